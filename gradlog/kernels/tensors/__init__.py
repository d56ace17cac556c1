"""What the kernels share for reading PyTorch tensors."""
