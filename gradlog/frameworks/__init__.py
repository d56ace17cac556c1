"""Which tensors a model has, and at what moment to read them."""

from __future__ import annotations

import sys
from typing import Any

from gradlog.capture.source import Source


def source_for(net: Any) -> Source:
    """A framework that is not imported cannot have made `net`, so none is imported to find out."""
    torch, mxnet = sys.modules.get("torch"), sys.modules.get("mxnet")
    if torch is not None and isinstance(net, torch.nn.Module):
        from gradlog.frameworks.pytorch.source import TorchSource

        return TorchSource(net)
    if mxnet is not None and isinstance(net, mxnet.gluon.Block):
        from gradlog.frameworks.mxnet.gluon import GluonSource

        return GluonSource(net)
    if mxnet is not None and isinstance(net, mxnet.module.BaseModule):
        from gradlog.frameworks.mxnet.module import ModuleSource

        return ModuleSource(net)
    raise TypeError(
        "the model must be a torch.nn.Module, an mxnet.gluon.Block or an mxnet.module.Module; "
        f"got {type(net).__name__}"
    )
