"""The numbering of updates: by hand, and by random loops against a simple model of them."""

import random
from types import SimpleNamespace

import pytest

from gradlog.capture import counter
from gradlog.capture.counter import Call
from gradlog.capture.events import UNSCALED, Scaling, UpdateBegins
from gradlog.capture.steps import (
    MOVES_AFTER_OPTIMIZER,
    MOVES_BY_HAND,
    STILL_CYCLES,
    STILL_CYCLES_WITH_OPTIMIZER,
    Fate,
    Steps,
)
from gradlog.kernels.future import Future
from gradlog.options import Options

A, B, C = frozenset({"a1", "a2"}), frozenset({"b"}), frozenset({"c"})
OVERFLOW = Scaling(8.0, 8.0, 1.0)
SEEDS = range(300)


class Loop:
    """What it reports arrives `lag` reports later, as from a device."""

    def __init__(self, every=1, first=0, own_step=None, lag=0):
        self.steps = Steps(Options(every=every, start_step=first), own_step, must_agree=bool)
        self.lag, self.reports, self.passes = lag, 0, 0

    def late(self, value):
        self.reports += 1
        arrival = self.reports + self.lag
        return Future(lambda: value, lambda: self.reports >= arrival)

    def update(self, keys=A, scaling=UNSCALED, after_pass=True, **more):
        self.passes += after_pass
        call = Call(keys, keys, self.passes, self.steps.own_step(), **more)
        return self.steps.update(call, self.late(scaling))

    def step(self, keys=A, **how):
        return self.update(keys, **how).step.result()

    def after_pass(self):
        return self.steps.after_pass(self.steps.own_step())

    def before_pass(self, cleared=True, moved=True, optimizer_exists=True):
        return self.steps.before_pass(*map(self.late, (cleared, moved, optimizer_exists)))

    def cycle(self, **how):
        self.after_pass()
        return self.before_pass(**how).result().fate


def test_the_count_begins_at_the_first_step_and_again_at_a_restart():
    loop = Loop(5, first=4)
    found = [loop.step() for _ in range(2)]
    loop.steps.restart(9, 0)
    found += [loop.step() for _ in range(2)]
    assert [(s.number, s.is_due) for s in found] == [(4, False), (5, True), (9, False), (10, True)]


def test_optimizers_share_a_step_until_a_parameter_comes_up_again():
    loop = Loop()
    numbers = [loop.step(keys).number for keys in (A, B, B, A, C, A | B, C, B)]
    assert numbers == [0, 0, 1, 1, 1, 2, 2, 3]


def test_optimizers_that_overlap_share_a_step_only_on_the_same_gradients():
    loop = Loop()
    both = A | B
    calls = [(A, True), (both, False), (A, True), (both, True), (both, False)]
    assert [loop.step(keys, after_pass=new).number for keys, new in calls] == [0, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("earlier", "is_replacement", "is_own_step"),
    [(1, True, False), (2, True, True), (5, False, False), (counter.STAGE_STEPS, False, True)],
)
def test_a_stage_begins_with_a_step_of_its_own(earlier, is_replacement, is_own_step):
    loop = Loop()
    for _ in range(earlier):
        loop.step(A)
    assert loop.step(B, is_replacement=is_replacement).number == earlier - 1 + is_own_step


def test_an_optimizer_that_sits_out_a_due_step_is_due_at_its_next_update():
    loop = Loop(2)
    found = [loop.step(keys) for keys in (A, B, A, A, A, B)]
    assert [each.number for each in found] == [0, 0, 1, 2, 3, 3]
    assert [each.is_due for each in found] == [True, True, False, True, False, True]


def test_a_skipped_update_takes_no_number_and_counts_once_for_all_optimizers():
    loop = Loop()
    for _ in range(2):
        assert all(loop.step(keys, scaling=OVERFLOW).is_skipped for keys in (A, B))
    step = loop.step()
    assert (step.number, step.overflows) == (0, 2)


@pytest.mark.parametrize(
    ("scaling", "is_skipped"),
    [
        (OVERFLOW, True),
        (Scaling(8.0, 8.0, 0.0), False),
        (Scaling(8.0, 8.0, None), False),
        (Scaling(0.5, 0.5, 1.0), False),
    ],
)
def test_only_a_known_overflow_that_the_scale_explains_is_a_skip(scaling, is_skipped):
    assert UpdateBegins(A, list, scaling).is_skipped is is_skipped
    assert Loop().step(scaling=scaling).is_skipped is is_skipped


@pytest.mark.parametrize(("first", "second", "was_due"), [(64, 128, True), (13, 14, False)])
def test_the_users_first_step_is_judged_by_its_next_move(first, second, was_due):
    loop = Loop(10, own_step=iter([first, second]).__next__)
    one, two = loop.step(), loop.step()
    assert (one.is_tentative, one.first_was_due, two.first_was_due) == (True, None, was_due)


@pytest.mark.parametrize(
    ("has_stepped", "how", "cycles"),
    [
        (False, {}, MOVES_BY_HAND),
        (True, {}, MOVES_AFTER_OPTIMIZER),
        (False, {"moved": False, "optimizer_exists": False}, STILL_CYCLES),
        (False, {"moved": False}, STILL_CYCLES_WITH_OPTIMIZER),
    ],
)
def test_cycles_are_held_until_enough_have_come(has_stepped, how, cycles):
    for made in (cycles - 1, cycles):
        loop = Loop()
        if has_stepped:
            loop.step()
        fates = [loop.cycle(**how) for _ in range(made)]
        assert fates == [Fate.HELD] * (cycles - 1) + [Fate.STEP] * (made == cycles)
        loop.after_pass()
        assert loop.step().number == has_stepped + made * (made == cycles)


def test_passes_that_move_nothing_are_no_steps_once_an_optimizer_has_stepped():
    loop = Loop()
    loop.step()
    assert [loop.cycle(moved=moved) for moved in (True, False)] == [Fate.HELD, Fate.UNUSED]
    assert loop.step().number == 1


def passes_a_multiple(every, before, now):
    """Walks over every step on the way, as docs/start.md lists those that are logged."""

    def is_logged(step):
        if every == "auto":
            return step < 10 or (step <= 1000 and step % 10 == 0) or step % 100 == 0
        return step % every == 0

    return any(map(is_logged, range(before + 1, now + 1) if before < now else [now]))


def random_loop(seed, has_own_step):
    """A loop, and its steps: the number of each, and whether it is due."""
    choose, own = random.Random(seed), SimpleNamespace(step=0)
    every, first = choose.choice([1, 2, 3, 10, "auto"]), choose.choice([0, 0, 7, 985])
    own_step = (lambda: own.step) if has_own_step else None
    loop = Loop(every, first, own_step, lag=choose.choice([0, 0, 1, 4, 30]))

    def numbers():
        number = 0 if has_own_step else first
        before = number - 1
        for turn in range(40):
            own.step, is_first = number, every == "auto" and not turn
            yield (
                number,
                is_first or (number != before and passes_a_multiple(every, before, number)),
            )
            move = choose.choice([0, 1, 1, 1, 2, 7, 64, 300, -5]) if has_own_step else 1
            before, number = number, max(0, number + move)

    return choose, loop, numbers()


def assert_foreseen(found, seed):
    """Each has an estimate, and the number and dueness that its step must turn out to have."""
    for estimate, number, is_due in found:
        step = estimate.step.result()
        assert (step.number, step.is_due) == (number, is_due), seed
        assert estimate.may_be_due or not is_due, seed


@pytest.mark.parametrize("has_own_step", [False, True])
def test_random_loops_with_optimizers_match_a_simple_model(has_own_step):
    for seed in SEEDS:
        choose, loop, numbers = random_loop(seed, has_own_step)
        optimizers, overflows, found = [A, B, C][: choose.randint(1, 3)], 0, []
        for number, is_due in numbers:
            while choose.random() < 0.15:
                overflows += 1
                for keys in optimizers:
                    loop.update(keys, OVERFLOW)
            assert loop.steps.may_log_next() or not is_due, seed
            for keys in choose.sample(optimizers, len(optimizers)):
                found.append((loop.update(keys), number, is_due))
        assert_foreseen(found, seed)
        assert loop.steps.settled().overflows == overflows, seed


@pytest.mark.parametrize("has_own_step", [False, True])
def test_random_loops_with_no_optimizer_match_a_simple_model(has_own_step):
    for seed in SEEDS:
        (choose, loop, numbers), found = random_loop(seed, has_own_step), []
        for number, is_due in numbers:
            for passes_left in reversed(range(choose.randint(1, 3))):
                assert loop.steps.may_log_next() or not is_due, seed
                found.append((loop.after_pass(), number, is_due))
                loop.before_pass(cleared=not passes_left, moved=not passes_left)
        assert_foreseen(found, seed)


@pytest.mark.parametrize("has_own_step", [False, True])
def test_optimizers_that_take_random_turns_are_each_logged_once_for_a_due_step(
    has_own_step, monkeypatch
):
    monkeypatch.setattr(counter, "STAGE_STEPS", 100)
    for seed in SEEDS:
        choose, loop, numbers = random_loop(seed, has_own_step)
        waiting, found = set(), []
        for number, is_due in numbers:
            waiting = {A, B, C} if is_due else waiting
            for keys in [A, *(each for each in (B, C) if choose.random() < 0.4)]:
                found.append((loop.update(keys), number, keys in waiting))
                waiting.discard(keys)
        assert_foreseen(found, seed)
