"""Event file to runs to findings to a report. Loads no framework and no protobuf."""
