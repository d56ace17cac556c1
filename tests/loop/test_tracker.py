"""The step tracker, fed with events: by hand, and by random loops against a model of them."""

import random
from types import SimpleNamespace

import pytest

from gradlog.loop import events
from gradlog.loop.events import Scaling
from gradlog.loop.tracker import State, StepTracker

A, B, C = frozenset({"a1", "a2"}), frozenset({"b"}), frozenset({"c"})
SEEDS = range(300)


def backward(tracker):
    return tracker.feed(events.BackwardEnded())


def clear(tracker):
    tracker.feed(events.GradientsCleared())


def begin(tracker, keys=A, is_inner=False):
    return tracker.feed(events.UpdateBegins(keys, list, is_inner=is_inner))


def update(tracker, keys=A):
    step = begin(tracker, keys)
    tracker.feed(events.UpdateEnded(list))
    return step


def skip(tracker, keys=A):
    tracker.feed(events.UpdateSkipped(keys))


def test_the_states_follow_a_step():
    tracker, states = StepTracker(1), []
    for event in (backward, backward, clear, backward, begin, backward, update, backward, skip):
        event(tracker)
        states.append(tracker.state)
    idle, adding, updating = State.IDLE, State.ACCUMULATING, State.UPDATING
    assert states == [adding, adding, idle, adding, updating, updating, idle, adding, idle]


def test_the_count_begins_at_the_first_step_and_again_at_a_restart():
    tracker = StepTracker(5, first=4)
    found = [update(tracker) for _ in range(2)]
    tracker.restart(9)
    found += [update(tracker) for _ in range(2)]
    assert [(s.number, s.is_due) for s in found] == [(4, False), (5, True), (9, False), (10, True)]


def test_optimizers_share_a_step_until_a_parameter_comes_up_again():
    tracker = StepTracker(1)
    numbers = [update(tracker, keys).number for keys in (A, B, B, A, C, A | B, C, B)]
    assert numbers == [0, 0, 1, 1, 1, 2, 2, 3]


def test_an_optimizer_that_sits_out_a_due_step_is_due_at_its_next_update():
    tracker = StepTracker(2)
    found = [update(tracker, keys) for keys in (A, B, A, A, A, B)]
    assert [each.number for each in found] == [0, 0, 1, 2, 3, 3]
    assert [each.is_due for each in found] == [True, True, False, True, False, True]


def test_an_inner_update_belongs_to_the_outer_one():
    tracker = StepTracker(2)
    for number in range(3):
        assert begin(tracker)[:3] == (number, True, number != 1)
        assert begin(tracker, is_inner=True)[:3] == (number, False, number != 1)


def test_a_skipped_update_takes_no_number_and_counts_once_for_all_optimizers():
    tracker = StepTracker(1)
    for _ in range(2):
        skip(tracker, A)
        skip(tracker, B)
    assert (update(tracker).number, tracker.overflows) == (0, 2)


@pytest.mark.parametrize(
    ("scaling", "kind"),
    [
        (Scaling(8.0, 8.0, 1.0), events.UpdateSkipped),
        (Scaling(8.0, 8.0, 0.0), events.UpdateBegins),
        (Scaling(8.0, 8.0, None), events.UpdateBegins),
        (Scaling(0.5, 0.5, 1.0), events.UpdateBegins),
    ],
)
def test_only_a_known_overflow_that_the_scale_explains_is_a_skip(scaling, kind):
    assert events.update_kind(scaling) is kind


def test_backward_makes_steps_only_until_an_optimizer_is_seen():
    tracker = StepTracker(1)
    assert [backward(tracker)[:2] for _ in range(2)] == [(0, True), (0, False)]
    clear(tracker)
    assert backward(tracker).number == 1
    update(tracker)
    assert backward(tracker) is None


@pytest.mark.parametrize(("first", "second", "was_due"), [(64, 128, True), (13, 14, False)])
def test_the_users_first_step_is_judged_by_its_next_move(first, second, was_due):
    tracker = StepTracker(10, own_step=iter([first, second]).__next__)
    assert update(tracker).is_tentative
    assert tracker.first_was_due is None
    update(tracker)
    assert tracker.first_was_due is was_due


def passes_a_multiple(every, before, now):
    """Walks over every step on the way, as docs/api.md lists those that are logged."""

    def is_logged(step):
        if every == "auto":
            return step < 10 or (step <= 1000 and step % 10 == 0) or step % 100 == 0
        return step % every == 0

    return any(map(is_logged, range(before + 1, now + 1) if before < now else [now]))


def random_loop(seed, has_own_step):
    """A tracker, and its steps: the number of each, and whether it is due."""
    choose, own = random.Random(seed), SimpleNamespace(step=0)
    every, first = choose.choice([1, 2, 3, 10, "auto"]), choose.choice([0, 0, 7, 985])
    tracker = StepTracker(every, first, (lambda: own.step) if has_own_step else None)

    def numbers():
        number = 0 if has_own_step else first
        before = number - 1
        for _ in range(40):
            own.step = number
            yield number, number != before and passes_a_multiple(every, before, number)
            move = choose.choice([0, 1, 1, 1, 2, 7, 64, 300, -5]) if has_own_step else 1
            before, number = number, max(0, number + move)

    return choose, tracker, numbers()


@pytest.mark.parametrize("has_own_step", [False, True])
def test_random_loops_with_optimizers_match_a_simple_model(has_own_step):
    for seed in SEEDS:
        choose, tracker, numbers = random_loop(seed, has_own_step)
        optimizers, overflows = [A, B, C][: choose.randint(1, 3)], 0
        tracker.has_optimizer = True
        for number, is_due in numbers:
            while choose.random() < 0.15:
                overflows += 1
                backward(tracker)
                for keys in optimizers:
                    skip(tracker, keys)
            for _ in range(choose.randint(0, 3)):
                assert tracker.may_log_next() or not is_due, seed
                assert backward(tracker) is None, seed
            for keys in choose.sample(optimizers, len(optimizers)):
                found = [begin(tracker, keys)]
                for _ in range(choose.choice([0, 0, 1, 2])):
                    backward(tracker)
                    found.append(begin(tracker, keys, is_inner=True))
                tracker.feed(events.UpdateEnded(list))
                assert {(each.number, each.is_due) for each in found} == {(number, is_due)}, seed
            if choose.random() < 0.5:
                clear(tracker)
            assert (tracker.overflows, tracker.state) == (overflows, State.IDLE), seed


@pytest.mark.parametrize("has_own_step", [False, True])
def test_random_loops_with_no_optimizer_match_a_simple_model(has_own_step):
    for seed in SEEDS:
        choose, tracker, numbers = random_loop(seed, has_own_step)
        for number, is_due in numbers:
            for _ in range(choose.randint(1, 3)):
                assert tracker.may_log_next() or not is_due, seed
                step = backward(tracker)
                assert (step.number, step.is_due) == (number, is_due), seed
            for _ in range(choose.randint(1, 2)):
                clear(tracker)


@pytest.mark.parametrize("has_own_step", [False, True])
def test_optimizers_that_take_random_turns_are_each_logged_once_for_a_due_step(has_own_step):
    for seed in SEEDS:
        choose, tracker, numbers = random_loop(seed, has_own_step)
        waiting = set()
        for number, is_due in numbers:
            waiting = {A, B, C} if is_due else waiting
            for keys in [A, *(each for each in (B, C) if choose.random() < 0.4)]:
                if tracker.has_optimizer:
                    backward(tracker)
                step = update(tracker, keys)
                assert (step.number, step.is_due) == (number, keys in waiting), seed
                waiting.discard(keys)
