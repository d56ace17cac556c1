import numpy as np
import pytest

from gradlog.capture.samples import SAMPLE_SIZE, places


@pytest.mark.parametrize("shape", [(768, 768), (768, 2304), (50_257, 768), (64, 64), (4096, 128)])
def test_a_sample_reaches_every_quarter_of_each_axis(shape):
    own = places(int(np.prod(shape)))
    assert SAMPLE_SIZE * 0.9 < len(own) <= SAMPLE_SIZE
    for indices, length in zip(np.unravel_index(own, shape), shape):
        assert set(indices * 4 // length) == {0, 1, 2, 3}


def test_a_small_tensor_is_taken_whole_and_a_larger_one_from_end_to_end():
    for size in range(3000):
        own = places(size)
        assert min(size, SAMPLE_SIZE // 3) <= len(own) <= SAMPLE_SIZE
        assert list(own) == list(range(size)) if size <= SAMPLE_SIZE else own[-1] > 0.95 * size
