import numpy as np
import pytest

from gradlog.format.trace import MISSING, SKIPPED, UNNUMBERED, TraceEncoder
from tests.support.events import events
from tests.support.logs import batch, split

# NumPy 2 casts and overflows by other rules than NumPy 1.
pytestmark = pytest.mark.both_environments


@pytest.fixture
def points(tmp_path):
    """A function from framed events to each stock scalar's steps and values."""

    def read(framed):
        (tmp_path / "tfevents").write_bytes(framed)
        found = {}
        for event in events(tmp_path):
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    found.setdefault(value.tag, []).append((event.step, value.simple_value))
        return found

    return read


@pytest.mark.parametrize("size", [1, 2, 10])
def test_scalars_have_one_finite_point_for_each_step(points, size):
    written = batch(
        [[3, 4], [9, 9], [9, 9], [np.inf, 1], [MISSING, 2]],
        steps=[0, 0, 1, 1, 2],
        parts=[0, 1, 0, 0, 0],
        flags=[0, 0, SKIPPED | UNNUMBERED, 0, 0],
        loss=[1, 9, 9, 2, np.nan],
        clip=[0.5, 9, 9, np.nan, 1],
        model="critic",
        rank=1,
    )
    encoder = TraceEncoder(draws_clip=True)
    assert points(b"".join(encoder.encode(one, True) for one in split(written, size))) == {
        "gradlog/loss/critic/rank1": [(0, 1), (1, 2)],
        "gradlog/norm_before_clipping/critic/rank1": [(0, 5), (2, 2)],
        "gradlog/clip/critic/rank1": [(0, 0.5), (2, 1)],
    }


def test_a_row_that_is_written_again_adds_no_point(points):
    encoder = TraceEncoder()
    assert points(encoder.encode(batch([[1]]), True))
    assert not points(encoder.encode(batch([[2]]), True))


def test_scalars_can_be_left_out(points):
    assert not points(TraceEncoder().encode(batch([[1]] * 3, loss=1.0), False))


@pytest.mark.parametrize(("tensors", "size"), [(2, 1), (6, 1), (300, 1), (2, 20), (300, 20)])
def test_a_step_takes_six_bytes_a_tensor_beyond_200(tensors, size):
    rng, encoder = np.random.default_rng(0), TraceEncoder()
    columns = {name: rng.random(100).astype(np.float32) for name in ("loss", "clip")}
    written = batch(
        rng.random((100, tensors)),
        100_000,
        [f"encoder.layers.{rng.integers(1000)}.attention.{n}.weight" for n in range(tensors)],
        lr=rng.random(100),
        loss_scale=65536.0,
        **columns,
    )
    total = sum(len(encoder.encode(one, True)) for one in split(written, size))
    assert total / 100 <= 200 + 6 * tensors


def test_arrays_that_do_not_fit_the_names_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        TraceEncoder().encode(batch([[1, 2]], names=["a"]), True)
