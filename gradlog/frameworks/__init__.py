"""Which tensors a model has, and what happens in its training loop."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from gradlog.capture.model import Model
from gradlog.frameworks.watcher import Watcher


class Framework(NamedTuple):
    model: type[Model]
    watcher: type[Watcher[Any]]


def framework_of(net: Any) -> Framework:
    """A framework that is not imported cannot have made `net`, so none is imported to find out."""
    torch, mxnet = sys.modules.get("torch"), sys.modules.get("mxnet")
    if torch is not None and isinstance(net, torch.nn.Module):
        from gradlog.frameworks.pytorch.model import TorchModel
        from gradlog.frameworks.pytorch.watcher import TorchWatcher

        return Framework(TorchModel, TorchWatcher)
    if mxnet is not None and isinstance(net, mxnet.gluon.Block):
        from gradlog.frameworks.mxnet.gluon import GluonModel
        from gradlog.frameworks.mxnet.watcher import GluonWatcher

        return Framework(GluonModel, GluonWatcher)
    if mxnet is not None and isinstance(net, mxnet.module.BaseModule):
        from gradlog.frameworks.mxnet.module import ModuleModel, ModuleWatcher

        return Framework(ModuleModel, ModuleWatcher)
    raise TypeError(
        "the model must be a torch.nn.Module, an mxnet.gluon.Block or an mxnet.module.Module; "
        f"got {type(net).__name__}"
    )
