"""What the kernels share for reading MXNet arrays."""
