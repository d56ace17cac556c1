"""From the events of a training loop to one record per logged step. Knows no framework."""
