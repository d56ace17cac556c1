"""Makes a sound kernel give wrong sketches, for the self-check to catch."""

from dataclasses import replace

import numpy as np


def changed(moment, change):
    def fault(table):
        moments = table.moments.copy()
        moments[:, moment] = change(moments[:, moment])
        return replace(table, moments=moments)

    return fault


FAULTS = {
    "counts": lambda table: replace(table, buckets=table.buckets + 1),
    "range": changed(1, lambda high: np.nextafter(high, 0)),
    "sum": changed(2, lambda total: total * 1.001),
    "norm": changed(3, lambda squares: np.minimum(squares, 3e38)),
    "bins": lambda table: table.with_bins(table.bins[:, ::-1]),
}


def spoil(monkeypatch, kernel, fault):
    sound = kernel.sketch
    monkeypatch.setattr(kernel, "sketch", lambda *args: sound(*args).then(fault))
