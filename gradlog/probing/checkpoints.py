"""Finds the two files of an MXNet checkpoint, however the user names it."""

from __future__ import annotations

import importlib.util
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from gradlog.options import whole_number

_SYMBOL_SUFFIX = "-symbol.json"
_PARAMS_FILE = re.compile(r"(?P<prefix>.*)-(?P<epoch>\d{4,})\.params")


class Checkpoint(NamedTuple):
    prefix: str
    epoch: int


def find_checkpoint(model: Any, epoch: int | None) -> Checkpoint | None:
    """None if `model` is not a path or a (path, epoch) pair."""
    match model:
        case str() | os.PathLike():
            path, epochs = model, [epoch]
        case (str() | os.PathLike() as path, paired):
            epochs = [epoch, paired]
        case _ if epoch is None:
            return None
        case _:
            raise TypeError(f"epoch goes with a checkpoint's prefix; got {type(model).__name__}")
    asked = {whole_number(each, "epoch", 0) for each in epochs if each is not None}

    path = os.path.expanduser(path)
    prefix = path.removesuffix(_SYMBOL_SUFFIX)
    if named := _PARAMS_FILE.fullmatch(path):
        prefix = named["prefix"]
        asked.add(int(named["epoch"]))
    if not Path(prefix + _SYMBOL_SUFFIX).is_file():
        raise FileNotFoundError(
            f"{path!r} is not an MXNet checkpoint: there is no {prefix + _SYMBOL_SUFFIX!r}. "
            "For a file of weights alone, load it into the model and probe the model."
        )
    checkpoint = Checkpoint(prefix, _one_epoch(prefix, asked))
    if importlib.util.find_spec("mxnet") is None:
        raise ModuleNotFoundError(f"{path!r} is an MXNet checkpoint, and mxnet is not installed")
    return checkpoint


def _one_epoch(prefix: str, asked: set[int]) -> int:
    folder, stem = os.path.split(prefix)
    files = map(_PARAMS_FILE.fullmatch, os.listdir(folder or "."))
    saved = sorted(int(file["epoch"]) for file in files if file and file["prefix"] == stem)
    candidates = sorted(asked) or saved
    if len(candidates) > 1:
        raise ValueError(f"choose one epoch of {prefix!r} among {candidates}, with epoch=")
    if not candidates or candidates[0] not in saved:
        wanted = f"{candidates[0]:04}" if candidates else "NNNN"
        raise FileNotFoundError(f"there is no '{prefix}-{wanted}.params'; saved epochs: {saved}")
    return candidates[0]
