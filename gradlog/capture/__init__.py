"""What measures work with: a model's tensors, reads of them, and the record that they fill."""
