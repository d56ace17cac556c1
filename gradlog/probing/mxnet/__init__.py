"""Probes MXNet models. Blocks and symbols alike run one operator at a time, under autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mxnet as mx

from gradlog.probing.checkpoints import Checkpoint
from gradlog.probing.mxnet.gluon import probe_block
from gradlog.probing.mxnet.symbols import probe_checkpoint, probe_module, probe_symbol
from gradlog.probing.taps import Taps


def backend(model: Any) -> Callable[..., Taps] | None:
    match model:
        case mx.gluon.Block():
            return probe_block
        case mx.mod.Module() | mx.mod.BucketingModule():
            return probe_module
        case Checkpoint():
            return probe_checkpoint
        case (mx.sym.Symbol(), dict(), dict()):  # as mx.model.load_checkpoint returns it
            return probe_symbol
    return None
