"""Many tensors in, one future out. The way in is `kernels` of the module `pytorch` or `mxnet`."""

from gradlog.kernels.choice import forced_kernel
from gradlog.kernels.cpu.threads import stop_threads

__all__ = ["forced_kernel", "stop_threads"]
