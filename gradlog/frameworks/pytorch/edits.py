"""Hooks for the edits of gradients that PyTorch itself makes: clipping and unscaling.

Private API: `clip_grad_norm_` and `clip_grad_value_` look their helpers up in their own module at
each call, so wrapping the helpers covers every way of importing them.
"""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils import clip_grad

from gradlog.frameworks.pytorch import marks, scalers, search
from gradlog.loop.events import ClippedByNorm, EditBegins
from gradlog.patches import Function, Hooks, Patch


class _Thread(threading.local):
    is_clipping_by_norm = False


_thread = _Thread()


def _unless_compiling(observed: Function) -> Callable[[Function], Function]:
    """In a compiled region the edit is left alone, and counts as one made by hand."""

    def wrap(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            return eagerly(original, *args, **kwargs)

        return call

    eagerly = torch.compiler.disable(observed)
    return wrap


def _announce(gradients: Sequence[Any], event: EditBegins) -> list[Any]:
    ids = set(map(id, gradients))
    return [watcher for watcher in hooks.listeners if watcher.before_edit(ids, event)]


def _accounted_for(
    parameters: Sequence[Any], event: EditBegins, edit: Callable[[], Any]
) -> tuple[list[Any], list[int]]:
    """Makes an edit whose effect is known. Returns whom it concerns, and the gradients' ids."""
    gradients = [each.grad for each in parameters]
    gradients = [each for each in gradients if each is not None]
    watchers = _announce(gradients, event)
    before = marks.versions(gradients) if watchers else []
    edit()
    ids = list(map(id, gradients))
    if watchers:
        writes = list(map(operator.sub, marks.versions(gradients), before))
        for watcher in watchers:
            watcher.account_for(ids, writes)
    return watchers, ids


def _by_norm(function: Function, *args: Any, **kwargs: Any) -> Any:
    was_clipping, _thread.is_clipping_by_norm = _thread.is_clipping_by_norm, True
    try:
        return function(*args, **kwargs)
    finally:
        _thread.is_clipping_by_norm = was_clipping


def _scale_by_norm(
    clip: Function, parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any
) -> None:
    edit = functools.partial(clip, parameters, max_norm, total_norm, *args, **kwargs)
    if type(total_norm) is not torch.Tensor or not isinstance(parameters, list):
        edit()  # the norm of a sharded model is spread over its ranks, so the factor is unknown
        return
    watchers, ids = _accounted_for(parameters, EditBegins(), lambda: _by_norm(edit))
    for watcher in watchers:
        norm = scalers.number(total_norm.detach(), 0.0)
        watcher.after_clipping(ClippedByNorm(ids, norm, float(max_norm)))


def _group(group: Function, lists: Any, *args: Any, **kwargs: Any) -> Any:
    """Every kind of clipping sorts the gradients by device before it changes them."""
    if not _thread.is_clipping_by_norm:
        _announce(lists[0], EditBegins(is_of_unknown_size=True))
    return group(lists, *args, **kwargs)


def _unscale(unscale: Function, scaler: Any, optimizer: Any) -> None:
    _accounted_for(
        search.parameters_of(optimizer),
        EditBegins(is_unscaling=scaler.is_enabled()),
        lambda: unscale(scaler, optimizer),
    )


hooks: Hooks[Any] = Hooks(
    Patch(clip_grad, "_get_total_norm", _unless_compiling(_by_norm)),
    Patch(clip_grad, "_clip_grads_with_norm_", _unless_compiling(_scale_by_norm)),
    Patch(clip_grad, "_group_tensors_by_device_and_dtype", _unless_compiling(_group)),
    Patch(torch.amp.GradScaler, "unscale_", _unless_compiling(_unscale)),
)
