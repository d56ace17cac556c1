"""Makes PyTorch's CPU tensors stand for those of a card."""

from types import SimpleNamespace

import torch

from gradlog.kernels.cuda import pytorch as torch_cuda
from gradlog.kernels.cuda.source import source
from gradlog.kernels.pytorch import kernels
from gradlog.kernels.tensors import driver
from tests.support import cuda_host

STREAM = 0x7654321000000020  # It needs all 64 bits, so a truncated handle shows.


def use_host_as_card(patch):
    """The device's index is None, which ctypes passes as 0."""
    patch.setattr(driver, "library", cuda_host.driver)
    patch.setattr(torch_cuda, "_image", lambda dtype, _: cuda_host.image(source(dtype)))
    patch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=STREAM))
    card = kernels.chooser.suitable(torch.device("cuda"))
    patch.setattr(kernels.chooser, "suitable", lambda _: card)
