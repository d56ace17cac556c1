"""Each loop yields after an update of plain SGD, whose weight change tells the true gradient."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradlog import GradLogger, read
from tests.support.device import DEVICE
from tests.support.events import assert_histogram, logged, steps
from tests.support.models import (
    LR,
    assert_gradients,
    implied_gradients,
    loss_of,
    mlp,
    sgd,
    train,
    weights_of,
)
from tests.support.options import EVERYTHING
from tests.support.waiting import eventually

LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


def repeat(optimizer, backward):
    while True:
        optimizer.zero_grad()
        backward()
        optimizer.step()
        yield


@loop
def plain(net):
    return repeat(sgd(net), lambda: loss_of(net).backward())


@loop
def accumulation(net):
    return repeat(sgd(net), lambda: [loss_of(net).backward() for _ in range(3)])


@loop
def clipping(net):
    def backward():
        loss_of(net).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.05)

    return repeat(sgd(net), backward)


@loop
def clipping_in_the_optimizers_own_hook(net):
    optimizer = sgd(net)
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(net.parameters(), 0.01))
    return repeat(optimizer, lambda: loss_of(net).backward())


def scaled(net, fused, clip=False, overflow_at=()):
    optimizer, scaler = sgd(net, fused=fused), torch.amp.GradScaler(DEVICE, growth_interval=2)
    for attempt in range(100):
        optimizer.zero_grad()
        for _ in range(2):
            scaler.scale(loss_of(net) * (1e38 if attempt in overflow_at else 1)).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
        if attempt not in overflow_at:
            yield


for fused in (False, True):
    kind = "fused" if fused else "unfused"
    LOOPS[f"{kind}_scaler"] = lambda net, fused=fused: scaled(net, fused)
    LOOPS[f"{kind}_scaler_clipped"] = lambda net, fused=fused: scaled(net, fused, clip=True)
    LOOPS[f"{kind}_overflows"] = lambda net, fused=fused: scaled(net, fused, False, (0, 1, 4))


@loop
def autocast(net):
    def backward():
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = loss_of(net)
        loss.backward()

    return repeat(sgd(net), backward)


@loop
def closure(net):
    optimizer = sgd(net)
    while True:
        optimizer.step(lambda: (optimizer.zero_grad(), loss_of(net).backward()))
        yield
        optimizer.step(closure=lambda: (optimizer.zero_grad(), loss_of(net).backward()))
        yield


@loop
def two_optimizers(net):
    first, second = sgd(net[0]), sgd(net[1:])
    while True:
        net.zero_grad()
        loss_of(net).backward()
        first.step()
        second.step()
        yield


@loop
def a_new_optimizer_each_step(net):
    while True:
        train(net)
        yield


@loop
def subclass_calling_super(net):
    class Subclass(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    sgd(net)  # This gives SGD.step its hooks too, so that they fire twice.
    return repeat(Subclass(net.parameters(), lr=LR), lambda: loss_of(net).backward())


@loop
def optimizer_in_backward(net):
    optimizers = {each: torch.optim.SGD([each], lr=LR) for each in net.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for each in net.parameters():
        each.register_post_accumulate_grad_hook(update)
    while True:
        loss_of(net).backward()
        yield


def checkpointed(net, reentrant):
    def backward():
        hidden = net[3](net[:3](torch.randn(6, 4)))
        checkpoint(net[3:], hidden, use_reentrant=reentrant).square().mean().backward()

    return backward


LOOPS["reentrant_checkpoint"] = lambda net: repeat(sgd(net), checkpointed(net, True))
LOOPS["non_reentrant_checkpoint"] = lambda net: repeat(sgd(net), checkpointed(net, False))


@loop
def gradient_penalty(net):
    def backward():
        inputs = torch.randn(6, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(net(inputs).sum(), inputs, create_graph=True)
        (slope.square().mean() + loss_of(net)).backward()

    return repeat(sgd(net), backward)


@loop
def assigned_by_hand(net):
    def assign():
        for each in net.parameters():
            each.grad = torch.randn_like(each)

    return repeat(sgd(net), assign)


@loop
def unfrozen_later(net):
    net[0].requires_grad_(False)
    optimizer = sgd(net[1:])
    train(net, 1, optimizer)
    yield
    net[0].requires_grad_(True)
    optimizer.add_param_group({"params": net[0].parameters()})
    yield from repeat(optimizer, lambda: loss_of(net).backward())


def by_hand(net, clear, backward):
    while True:
        backward()
        for each in net.parameters():
            each.data.sub_(LR * each.grad)
            clear(each)
        yield


for name, clear in {
    "none": lambda each: setattr(each, "grad", None),
    "zero": lambda each: each.grad.zero_(),
    "data_zero": lambda each: each.grad.data.zero_(),
}.items():
    LOOPS[f"no_optimizer_{name}"] = lambda net, clear=clear: by_hand(
        net, clear, lambda: [loss_of(net).backward() for _ in range(2)]
    )
LOOPS["no_optimizer_reentrant"] = lambda net: by_hand(
    net, lambda each: each.grad.zero_(), checkpointed(net, True)
)


def run(name, attach, updates=5):
    net = mlp()
    logger = attach(net)
    history = [weights_of(net)]
    history += [weights_of(net) for _, _ in zip(range(updates), LOOPS[name](net))]
    if logger:
        logger.close()
    return history, torch.get_rng_state()


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["default", "everything"])
@pytest.mark.parametrize("name", LOOPS)
def test_each_update_logs_the_true_gradient_and_changes_no_bit(tmp_path, name, options, notices):
    history, random_state = run(name, GradLogger(tmp_path, **options).attach)
    records = logged(tmp_path)
    assert [one.step for one in records] == [0, 1, 2, 3, 4]
    for one, before, after in zip(records, history, history[1:]):
        assert_gradients(one, implied_gradients(before, after))
    assert notices() == []

    bare_history, bare_random_state = run(name, lambda net: None)
    torch.testing.assert_close(history, bare_history, rtol=0, atol=0)
    assert torch.equal(random_state, bare_random_state)


@pytest.mark.parametrize(
    ("clipped", "unclipped"),
    [
        ("clipping", "plain"),
        ("fused_scaler_clipped", "fused_scaler"),
        ("unfused_scaler_clipped", "unfused_scaler"),
        ("fused_overflows", "fused_overflows"),
        ("closure", "closure"),
        ("two_optimizers", "two_optimizers"),
        ("optimizer_in_backward", "optimizer_in_backward"),
        ("assigned_by_hand", "assigned_by_hand"),
    ],
)
def test_when_backward_logs_the_unscaled_sum_before_clipping(tmp_path, clipped, unclipped):
    run(clipped, GradLogger(tmp_path, when="backward", every=2).attach)
    history, _ = run(unclipped, lambda net: None)
    records = logged(tmp_path)
    updates = [one.step for one in records]
    assert updates == [0, 2, 4]
    for one, update in zip(records if clipped == unclipped else records[:1], updates):
        assert_gradients(one, implied_gradients(*history[update : update + 2]))


@pytest.mark.parametrize("name", ["fused_overflows", "unfused_overflows"])
def test_handled_overflows_are_counted(tmp_path, name):
    run(name, GradLogger(tmp_path, tags="all").attach)
    assert [one.scalars["gradlog/overflows"] for one in logged(tmp_path)] == [2, 2, 3, 3, 3]


@pytest.mark.parametrize("name", ["accumulation", "no_optimizer_zero", "two_optimizers"])
def test_the_default_schedule_thins_out(tmp_path, name):
    run(name, GradLogger(tmp_path).attach, updates=45)
    assert steps(tmp_path) == [*range(10), 10, 20, 30, 40]


def test_nesterov_foreach_does_not_leak_into_the_log(tmp_path):
    net = mlp()
    optimizer = sgd(net, momentum=0.9, nesterov=True, foreach=True)
    with GradLogger(tmp_path).attach(net):
        loss_of(net).backward()
        truth = net[0].weight.grad.clone()
        optimizer.step()
    assert_histogram(logged(tmp_path)[0].gradient("0.weight"), truth)


def test_lbfgs_logs_the_gradient_at_the_weights_it_starts_from(tmp_path):
    net, inputs, truths = mlp().eval(), torch.randn(6, 4), []
    optimizer = torch.optim.LBFGS(net.parameters(), max_iter=4)

    def closure():
        optimizer.zero_grad()
        loss = (net(inputs) - 1).square().mean()
        loss.backward()
        return loss

    with GradLogger(tmp_path).attach(net):
        for _ in range(2):
            truths += torch.autograd.grad((net(inputs) - 1).square().mean(), net[0].weight)
            optimizer.step(closure)
    for one, truth in zip(logged(tmp_path), truths, strict=True):
        assert_histogram(one.gradient("0.weight"), truth)


@pytest.mark.parametrize("options", [{}, {"when": "backward", **EVERYTHING}])
def test_a_gan_logs_one_clean_record_per_update_of_each(tmp_path, options):
    generator, critic = mlp(), nn.Linear(2, 1)
    nets = {"G": generator, "D": critic}
    optimizers = {name: sgd(net) for name, net in nets.items()}
    truths = {"G": [], "D": []}
    with GradLogger(tmp_path, tags="all", **options).attach(generator, "G").attach(critic, "D"):
        for name in "GDDGDD":
            before, fake = weights_of(nets[name]), generator(torch.randn(6, 4))
            optimizers[name].zero_grad()
            critic(fake if name == "G" else fake.detach()).square().mean().backward()
            optimizers[name].step()
            truths[name].append(implied_gradients(before, weights_of(nets[name])))
    for name, own in truths.items():
        records = [one for one in logged(tmp_path) if one.notes["model"] == name]
        assert [one.step for one in records] == list(range(len(own)))
        for one, truth in zip(records, own):
            assert_gradients(one, truth, f"{name}/")
            assert f"gradlog/global_norm/{name}" in one.scalars


def test_a_lazy_module_is_logged_once_it_trains(tmp_path, notices):
    net = nn.Sequential(nn.LazyLinear(3))
    with GradLogger(tmp_path).attach(net):
        loss_of(net).backward()
    assert_histogram(logged(tmp_path)[0].gradient("0.weight"), net[0].weight.grad)
    assert notices() == []


def test_create_graph_gradients_are_logged(tmp_path, recwarn):
    net = mlp()
    with GradLogger(tmp_path).attach(net):
        loss_of(net).backward(create_graph=True)
    assert_histogram(logged(tmp_path)[0].gradient("0.weight"), net[0].weight.grad.detach())


def test_a_step_that_raises_does_not_silence_later_ones(tmp_path):
    net = mlp()
    optimizer = sgd(net)
    with GradLogger(tmp_path).attach(net):
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        train(net, 2, optimizer)
    assert steps(tmp_path) == [0, 1]


def test_a_flush_between_the_first_backward_and_step_logs_nothing_twice(tmp_path):
    net = mlp()
    optimizer, before = sgd(net), weights_of(net)
    with GradLogger(tmp_path).attach(net) as logger:
        for _ in range(2):
            loss_of(net).backward()
            logger.flush()
        optimizer.step()
    (one,) = logged(tmp_path)
    assert_gradients(one, implied_gradients(before, weights_of(net)))


def test_a_loop_with_no_optimizer_is_written_without_a_flush(tmp_path):
    net = mlp()
    with GradLogger(tmp_path, every=1).attach(net):
        for _ in zip(range(50), LOOPS["no_optimizer_none"](net)):
            pass
        eventually(lambda: any(len(run.steps) >= 49 for run in read(tmp_path).runs.values()))


@pytest.mark.parametrize("name", ["no_optimizer_zero", "accumulation", "two_optimizers"])
def test_a_flush_after_every_step_adds_no_record(tmp_path, name):
    net = mlp()
    with GradLogger(tmp_path, **EVERYTHING).attach(net) as logger:
        for _ in zip(range(4), LOOPS[name](net)):
            logger.flush()
    assert steps(tmp_path) == [0, 1, 2, 3]
