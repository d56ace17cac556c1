"""Gradient logging for PyTorch and MXNet: `GradLogger(writer).attach(net)`."""

__version__ = "0.1.0"
