"""What a sketch must hold, worked out with NumPy arithmetic and none of gradlog's code."""

from types import SimpleNamespace

import numpy as np
import pytest

FLOAT32_MAX = float(np.finfo(np.float32).max)


def bucket_numbers(values):
    """Eight buckets an octave, numbered outward from 2048 for positive and 2047 for negative."""
    magnitudes = np.minimum(np.abs(values), FLOAT32_MAX).astype(np.float32).astype(np.float64)
    fractions, exponents = np.frexp(magnitudes)
    normal = (exponents + 126) * 8 + np.floor(fractions * 16 - 8)
    outward = np.where(magnitudes < 2.0**-126, np.floor(magnitudes * 2.0**129), normal)
    return np.where(values > 0, 2048 + outward, 2047 - outward).astype(np.int64)


def sketches_in(table):
    """Each row of a table as an object of its own."""
    columns = "count zeros nans infs finite min max sum sum_squares"
    columns = {name: getattr(table, name).tolist() for name in columns.split()}
    for name, items, lengths in [
        ("buckets", table.buckets, table.occupied),
        ("counts", table.bucket_counts, table.occupied),
        ("bins", table.bin_counts, table.binned),
    ]:
        assert len(items) == lengths.sum()
        columns[name] = np.split(items, np.cumsum(lengths))[:-1]
    return [
        SimpleNamespace(**dict(zip(columns, row))) for row in zip(*columns.values(), strict=True)
    ]


def waited(future):
    """The sketches of a read in which no tensor failed."""
    assert future.failures == {}
    return sketches_in(future.result())


def assert_sketch(sketch, values, bins=None):
    values = np.asarray(values, np.float64).ravel()
    finite = values[np.isfinite(values)]
    assert sketch.count == values.size
    assert sketch.nans == np.isnan(values).sum()
    assert sketch.infs == np.isinf(values).sum()
    assert sketch.zeros == (values == 0).sum()
    buckets, counts = np.unique(bucket_numbers(finite[finite != 0]), return_counts=True)
    np.testing.assert_array_equal(sketch.buckets, buckets)
    np.testing.assert_array_equal(sketch.counts, counts)
    assert sketch.min == finite.min(initial=np.inf)
    assert sketch.max == finite.max(initial=-np.inf)
    assert sketch.sum == pytest.approx(finite.sum(), rel=0, abs=1e-5 * np.abs(finite).sum())
    assert sketch.sum_squares == pytest.approx(np.square(finite).sum(), rel=1e-5, abs=0)
    if bins is not None:
        assert sketch.bins.sum() == finite.size
        if sketch.min < sketch.max:
            edges = np.linspace(finite.min(), finite.max(), bins + 1)
            np.testing.assert_array_equal(sketch.bins, np.histogram(finite, edges)[0])


def random_values(seed, most=20_000):
    """Float32 values of a random size, scale and spread, salted with awkward ones."""
    rng = np.random.default_rng(seed)
    size = int(np.exp(rng.uniform(0, np.log(most))))
    exponents = rng.uniform(-28, 26) + rng.choice([0, 1, 4]) * rng.uniform(-2, 2, size)
    values = (rng.standard_normal(size) * 10.0**exponents).astype(np.float32)
    for special in (0.0, -0.0, np.nan, np.inf, -np.inf, 1e-42, 1.0):
        if rng.random() < 0.3:
            values[rng.random(size) < rng.choice([0.001, 0.1, 0.9])] = special
    return values


HARD_VALUES = {
    "mixed": [1, np.nan, -2, np.inf, 0],
    "all_nan": [np.nan] * 7,
    "all_zero": [0.0, -0.0] * 1500,
    "constant": [0.3] * 2500,
    "single": [-7.0],
    "empty": [],
    "huge": [1e25, -3e25, 2e25],
    "tiny": [1e-25, -3e-25, 2e-25],
    "extremes": [FLOAT32_MAX, -FLOAT32_MAX, 2.0**-149, -(2.0**-149), 2.0**-126],
    "on_edges": [-2.0, -1.125, -1.0, 0.0, 1.0, 1.125, 2.0],
}
