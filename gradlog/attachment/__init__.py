"""One attached model: from the events of its loop, through its measures, to the writer."""
