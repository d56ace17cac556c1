"""Gradients at the outputs of a Gluon block's layers.

`attach_grad` on an output would cut the graph. Adding a zero array that has `attach_grad` does not,
and that array receives the output's gradient.
"""

from __future__ import annotations

from typing import Any

import mxnet as mx

from gradlog.capture.attachment import Attachment
from gradlog.capture.containment import contained
from gradlog.capture.selection import LayerNames
from gradlog.capture.source import Item
from gradlog.format.record import ACTIVATION
from gradlog.frameworks.mxnet.arrays import NDArray, is_fresh, plain
from gradlog.kernels.mxnet import kernels


class ActivationWatcher:
    def __init__(self, attachment: Attachment) -> None:
        self.attachment = attachment
        self._names = LayerNames(attachment.source, attachment.options)
        self._taps: list[tuple[str, NDArray]] = []
        self._past_trainable = False

    @contained
    def tap(self, block: Any, output: Any) -> Any:
        """The output to use in place of `output`, or None to leave it."""
        if not mx.autograd.is_recording() or not self.attachment.may_log_next():
            return None
        # A tap before the first trainable layer would send backward through operators that it
        # never reaches otherwise, and that may have no gradient.
        self._past_trainable = self._past_trainable or any(
            each.grad_req != "null" for each in block.collect_params().values()
        )
        name = self._names.find(block, self.attachment.steps.upcoming)
        return self._tapped(name, output) if name is not None and self._past_trainable else None

    def collect(self) -> list[Item]:
        """Takes the taps that the last backward pass reached."""
        items = [Item(ACTIVATION, name, zero.grad) for name, zero in self._taps if is_fresh(zero)]
        self._taps = [(name, zero) for name, zero in self._taps if not is_fresh(zero)]
        self._past_trainable = False
        return items

    def forget(self) -> None:
        self._taps, self._past_trainable = [], False

    def _tapped(self, name: str, output: Any) -> Any:
        if type(output) in (list, tuple):
            return type(output)(self._tapped(name, part) for part in output)
        if type(output) is dict:
            return {key: self._tapped(name, part) for key, part in output.items()}
        is_dense = isinstance(output, mx.nd.NDArray) and output.stype == "default"
        if not is_dense or "float" not in kernels.dtype_name(output):
            return output
        with mx.autograd.pause():
            zero = mx.nd.zeros_like(plain(output))
        zero.attach_grad()
        self._taps.append((name, zero))
        # `+` broadcasts, which drops MKLDNN's layout and so changes the rounding of what follows.
        tapped = mx.nd.elemwise_add(plain(output), zero)
        return tapped.as_np_ndarray() if isinstance(output, mx.np.ndarray) else tapped
