"""The tests that every kernel of both frameworks must pass.

A test class inherits `KernelSuite` and supplies the fixture `kernel`, an object with:
`array(values, dtype)`, the framework's array; `values(array)`, its contents as NumPy float64;
`sketch`, `norms` and `scalars`, the dispatcher's `sketch`, `norms` and `values`;
and `overwrite(array)`.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gradlog.format.sketch import bin_edges
from tests.support.oracle import HARD_VALUES, assert_sketch, random_values, sketches_in, waited

DTYPES = ["float32", "float16", "bfloat16", "float64"]


def check(kernel, arrays, bins=None):
    sketches = waited(kernel.sketch(arrays, bins))
    assert len(sketches) == len(arrays)
    for sketch, array in zip(sketches, arrays):
        assert_sketch(sketch, kernel.values(array), bins)
    return sketches


class KernelSuite:
    @pytest.mark.parametrize("bins", [None, 16])
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_hard_values_match_the_oracle(self, kernel, dtype, bins):
        check(kernel, [kernel.array(values, dtype) for values in HARD_VALUES.values()], bins)

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_random_values_match_the_oracle(self, kernel, dtype):
        seeds = range(100 * DTYPES.index(dtype), 100 * DTYPES.index(dtype) + 16)
        check(kernel, [kernel.array(random_values(seed), dtype) for seed in seeds])

    @pytest.mark.parametrize("bins", [1, 7, 1000, 5000])
    def test_bins_match_numpy_for_mixed_dtypes_in_one_call(self, kernel, bins):
        arrays = [kernel.array(random_values(bins + i), DTYPES[i % 4]) for i in range(6)]
        check(kernel, arrays, bins)

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    def test_values_on_and_beside_bin_edges_fall_on_the_right_side(self, kernel, dtype):
        edges = np.linspace(-0.7, 2.3, 301).astype(dtype)
        beside = [np.nextafter(edges[1:-1], side, dtype=dtype) for side in (-9, 9)]
        arrays = [np.concatenate([edges, *beside]), np.arange(301) / 4]
        check(kernel, [kernel.array(values, dtype) for values in arrays], 300)

    @pytest.mark.parametrize(
        "values",
        [1 + np.arange(6) * 2.0**-52, [-1.7e308, -1e308, 0, 2e307, 1.7e308], [0, 1e-310, 3e-310]],
        ids=["closer than rounding", "wider than float64", "subnormal"],
    )
    def test_bins_follow_the_written_edges_at_the_limits_of_float64(self, kernel, values):
        (sketch,) = waited(kernel.sketch([kernel.array(values, "float64")], 100))
        with np.errstate(over="ignore"):
            inner = bin_edges(min(values), max(values), 100)[1:-1]
        expected = np.bincount(np.searchsorted(inner, values, side="right"), minlength=100)
        np.testing.assert_array_equal(sketch.bins, expected)

    def test_constant_values_fill_the_last_bin(self, kernel):
        (sketch,) = waited(kernel.sketch([kernel.array([0.5, 0.5, np.inf], "float32")], 3))
        assert sketch.bins.tolist() == [0, 0, 2]

    def test_every_bucket_edge_and_its_neighbour_is_counted(self, kernel):
        edges = np.arange(1, 2040, dtype=np.int32) << 20
        values = np.concatenate([edges, edges - 1]).view(np.float32)
        check(kernel, [kernel.array(np.concatenate([values, -values]), "float32")])

    def test_every_half_precision_value_is_counted(self, kernel):
        patterns = np.arange(1 << 16, dtype=np.uint32)
        halves = kernel.array(patterns.astype(np.uint16).view(np.float16), "float16")
        check(kernel, [halves, kernel.array((patterns << 16).view(np.float32), "bfloat16")])

    def test_float64_beyond_float32_is_counted_in_the_end_buckets(self, kernel):
        cases = [[1e100, -1e100, 1.0], [1e-100, -1e-100, 0.0], [1.125 - 1e-12, 3.5e38, np.nan]]
        huge, tiny, _ = check(kernel, [kernel.array(case, "float64") for case in cases], 4)
        assert (huge.buckets[[0, -1]].tolist(), huge.infs) == ([8, 4087], 0)
        assert (tiny.buckets.tolist(), tiny.zeros) == ([2047, 2048], 1)

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_sums_hold_when_the_scale_changes_along_a_tensor(self, kernel, dtype):
        rising = np.repeat([0, 1e-42, 1e-25, 1, 1e25, 3e38], 4100)
        cases = [rising, rising[::-1], rising[:8200], rising[:12300], rising[12299::-1]]
        check(kernel, [kernel.array(case, dtype) for case in cases])

    def test_a_large_tensor_matches_the_oracle(self, kernel):
        values = np.random.default_rng(0).standard_normal(600_011) + 0.5
        values[100_000:200_000], values[[5, 300_000, -1]] = 0, [np.nan, -np.inf, 40]
        check(kernel, [kernel.array([1], "float32"), kernel.array(values, "float32")], 10)

    def test_merging_equals_sketching_the_whole(self, kernel):
        for seed in range(4):
            values = random_values(seed + 40)
            cuts = np.sort(np.random.default_rng(seed).integers(0, len(values) + 1, 3))
            parts = [kernel.array(part, "float32") for part in np.split(values, cuts)]
            assert_sketch(sketches_in(kernel.sketch(parts).result().merged([0] * 4, 1))[0], values)

    def test_no_arrays_give_no_sketches(self, kernel):
        assert waited(kernel.sketch([])) == []

    def test_only_empty_arrays_give_empty_sketches(self, kernel):
        check(kernel, [kernel.array(np.zeros((0, 3)), "float32")], 4)

    def test_an_array_may_be_overwritten_before_the_sketch_is_read(self, kernel):
        values = np.linspace(-1, 2, 30_000, dtype=np.float32)
        array = kernel.array(values, "float32")
        pending = kernel.sketch([array], 5)
        kernel.overwrite(array)
        assert_sketch(waited(pending)[0], values, 5)

    def test_a_pending_sketch_does_not_keep_its_array_alive(self, kernel):
        array = kernel.array([1, 2, 3], "float32")
        references = sys.getrefcount(array)
        pending = kernel.sketch([array], 2)
        assert sys.getrefcount(array) == references
        assert_sketch(waited(pending)[0], [1, 2, 3], 2)

    def test_pending_sketches_are_read_late_twice_and_on_other_threads(self, kernel):
        pendings = [kernel.sketch([kernel.array([i, -1], "float32")]) for i in range(6)]
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(waited, pendings * 2))
        check(kernel, [kernel.array([9, 9], "float32")])
        for i, (sketch,) in enumerate(results):
            assert_sketch(sketch, [i % 6, -1])

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_norms_match_numpy_and_keep_nan_and_inf(self, kernel, dtype):
        normal = np.random.default_rng(0).standard_normal(9000)
        cases = [*HARD_VALUES.values(), *map(random_values, range(8)), [np.inf, 1, -np.inf]]
        cases += [normal * 1e25, normal * 1e-25, np.append(normal, [np.inf, np.nan])]
        arrays = [kernel.array(case, dtype) for case in cases]
        norms = kernel.norms(arrays).result()
        assert norms.dtype == np.float64
        np.testing.assert_allclose(norms, [np.linalg.norm(kernel.values(a)) for a in arrays], 1e-5)

    def test_norms_of_nothing_are_zero(self, kernel):
        assert kernel.norms([]).result().tolist() == []
        norms = kernel.norms([kernel.array([], "float32")]).result()
        assert (norms.tolist(), norms.dtype) == ([0], np.float64)

    def test_values_keep_their_sign_and_are_those_at_the_call(self, kernel):
        numbers = [-2.5, np.nan, -np.inf, 1e-300, 0.0, 3.0]
        arrays = [kernel.array([number], DTYPES[i % 4]) for i, number in enumerate(numbers)]
        future = kernel.scalars(arrays)
        kernel.overwrite(arrays[0])
        np.testing.assert_array_equal(future.result(), numbers)

    def test_a_value_with_several_elements_fails_alone(self, kernel):
        future = kernel.scalars([kernel.array(case, "float32") for case in ([1, 2], [[3]])])
        assert list(future.failures) == [0]
        np.testing.assert_array_equal(future.result(), [np.nan, 3])

    def test_what_is_no_array_fails_alone(self, kernel):
        arrays = [kernel.array([3, 4], "float32"), object(), kernel.array([1], "float32")]
        sketches, norms = kernel.sketch(arrays), kernel.norms(arrays)
        assert list(sketches.failures) == list(norms.failures) == [1]
        assert (sketches.result().count.tolist(), norms.result().tolist()) == ([2, 0, 1], [5, 0, 1])

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_a_row_holds_nothing_of_the_row_before(self, kernel, dtype):
        cases = [[np.nan, -np.inf, 1e-44, -1e-44, 0, 3e38], [1, -1], [0, -0.0], [1e-44], [2]] * 2
        check(kernel, [kernel.array(np.resize(case, 70), dtype) for case in cases])
