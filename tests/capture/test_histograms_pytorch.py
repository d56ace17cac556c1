import math

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.distribution.compressor import compress_histogram
from tensorboard.util.tensor_util import make_ndarray
from torch import nn

from gradlog import GradLogger
from tests.support.events import assert_histogram, logged

NAN, INF = math.nan, math.inf


def log_gradient(directory, gradient, **options):
    net = nn.Module()
    net.w = nn.Parameter(torch.zeros(gradient.shape, dtype=gradient.dtype))
    with GradLogger(directory, tags="all", **options).attach(net):
        net.w.grad = gradient
        torch.optim.SGD(net.parameters(), lr=0.1).step()
    (one,) = logged(directory)
    return one


def as_tensorboard_loads(directory):
    (event,) = EventAccumulator(str(directory)).Reload().Tensors("gradients/w")
    return make_ndarray(event.tensor_proto)


@pytest.mark.parametrize("bins", [None, 10])
def test_nonfinite_values_are_counted_beside_the_finite_ones(tmp_path, bins, notices):
    one = log_gradient(tmp_path, torch.tensor([1, NAN, -2, INF, 0]), bins=bins)
    assert_histogram(one.gradient("w"), [1, -2, 0])
    assert [one.rows["w"][key] for key in ("count", "nans", "infs", "zeros")] == [5, 1, 1, 1]
    assert one.scalars["gradlog/nonfinite"] == 2
    (notice,) = notices()
    assert "non-finite" in notice and "'w'" in notice


@pytest.mark.parametrize("bins", [None, 10])
def test_all_nan_gives_the_count_and_no_histogram(tmp_path, bins, notices):
    one = log_gradient(tmp_path, torch.full((6,), NAN), bins=bins)
    assert (one.histograms, one.rows["w"]["nans"]) == ({}, 6)
    assert one.scalars == {"gradlog/nonfinite": 6}


@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (1e25, torch.float32),
        (1e-25, torch.float32),
        (1e-9, torch.bfloat16),
        (1e5, torch.bfloat16),
        (2e4, torch.float16),
        (1e-7, torch.float16),
    ],
)
def test_extreme_magnitudes_keep_their_values_and_norm(tmp_path, size, dtype):
    gradient = (torch.tensor([1.0, -2.0, 3.0], dtype=torch.float64) * size).to(dtype)
    one = log_gradient(tmp_path, gradient)
    assert_histogram(one.gradient("w"), gradient.double())
    norm = pytest.approx(gradient.double().norm().item(), rel=1e-6, abs=0)
    assert one.scalars["grad_norm/w"] == one.scalars["gradlog/global_norm"] == norm


def test_float64_beyond_float32_is_neither_inf_nor_zero(tmp_path):
    one = log_gradient(tmp_path, torch.tensor([1e60, -1e60, 1e-60], dtype=torch.float64))
    row = one.rows["w"]
    assert (row["infs"], row["zeros"], row["max"]) == (0, 0, 1e60)
    assert np.isfinite(as_tensorboard_loads(tmp_path)).all()


def test_complex_gradients_log_their_magnitude(tmp_path):
    assert_histogram(log_gradient(tmp_path, torch.tensor([3j, -4j])).gradient("w"), [3, 4])


@pytest.mark.parametrize("bins", [None, 7])
def test_a_sparse_gradient_counts_its_zeros_and_stays_as_it_was(tmp_path, bins):
    net = nn.Embedding(100, 8, sparse=True)
    with GradLogger(tmp_path, bins=bins).attach(net):
        net(torch.tensor([1, 1, 7])).sum().backward()
    (one,) = logged(tmp_path)
    assert (one.rows["weight"]["count"], one.rows["weight"]["zeros"]) == (800, 784)
    assert_histogram(one.gradient("weight"), net.weight.grad.to_dense())
    assert not net.weight.grad.is_coalesced()


def test_a_sparse_gradient_is_never_made_dense(tmp_path):
    net = nn.Module()
    net.w = nn.Parameter(torch.zeros(1).expand(2**20, 2**20))
    net.w.grad = torch.sparse_coo_tensor([[5], [9]], [2.0], net.w.shape, check_invariants=True)
    with GradLogger(tmp_path) as logger:
        logger.log(net)
    assert logged(tmp_path)[0].rows["w"]["zeros"] == 2**40 - 1


def test_one_outlier_leaves_the_median_readable(tmp_path):
    log_gradient(tmp_path, torch.cat([torch.linspace(0.9e-4, 1.1e-4, 1000), torch.ones(1)]))
    median = dict(compress_histogram(as_tensorboard_loads(tmp_path)))[5000]
    assert median == pytest.approx(1e-4, rel=0.05)


@pytest.mark.parametrize("bins", [None, 10])
@pytest.mark.parametrize("values", [[2.0] * 5, [-0.3], [0.0] * 4])
def test_a_constant_gives_one_bar_with_a_width(tmp_path, values, bins):
    histogram = log_gradient(tmp_path, torch.tensor(values), bins=bins).gradient("w")
    assert_histogram(histogram, np.float32(values))
    assert list(histogram.bucket) == [len(values)]
    assert histogram.bucket_limit[0] > histogram.min


def test_bins_are_numpys_equal_width_bins(tmp_path):
    gradient = torch.randn(50_000, generator=torch.Generator().manual_seed(0))
    histogram = log_gradient(tmp_path, gradient, bins=1000).gradient("w")
    counts, edges = np.histogram(gradient.double(), 1000)
    np.testing.assert_array_equal(histogram.bucket, counts)
    np.testing.assert_array_equal(histogram.bucket_limit, edges[1:])
