"""Each loop yields after an update of plain SGD, whose weight change tells the true gradient."""

import mxboard  # noqa: F401  (its protobuf classes must be the ones loaded)
import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.contrib import amp

from gradlog import GradLogger
from tests.support.blocks import CPUS, LR, loss_of, mlp, sgd, weights_of, with_loss_scaler
from tests.support.events import assert_histogram, logged
from tests.support.options import EVERYTHING


def plain(net):
    trainer = sgd(net.collect_params())
    while True:
        loss_of(net).backward()
        trainer.step(1)
        yield


def accumulation(net):
    net.collect_params().setattr("grad_req", "add")
    trainer = sgd(net.collect_params())
    while True:
        for _ in range(3):
            autograd.backward([loss_of(net)])
        trainer.step(1)
        net.collect_params().zero_grad()
        yield


def clipping(net):
    trainer = sgd(net.collect_params())
    while True:
        loss_of(net).backward()
        gluon.utils.clip_global_norm([p.grad() for p in net.collect_params().values()], 0.05)
        trainer.step(1)
        yield


def two_trainers(net):
    trainers = [sgd(net.collect_params(pattern)) for pattern in (".*weight", ".*bias")]
    while True:
        loss_of(net).backward()
        for trainer in trainers:
            trainer.step(1)
        yield


def two_contexts(net, split_step=False, **options):
    trainer = sgd(net.collect_params(), **options)
    while True:
        for context in CPUS:
            loss_of(net, context).backward()
        if split_step:
            trainer.allreduce_grads()
            trainer.update(1)
        else:
            trainer.step(1)
        yield


def scaled(net, unscale=False):
    trainer = with_loss_scaler(sgd(net.collect_params()))
    for attempt in range(100):
        loss = loss_of(net)
        with (
            autograd.record(),
            amp.scale_loss(loss * (1e38 if attempt in (0, 3) else 1), trainer) as each,
        ):
            each.backward()
        if unscale:
            amp.unscale(trainer)
        trainer.step(1)
        if attempt not in (0, 3):
            yield


def no_trainer(net, contexts=CPUS[:1], passes=1):
    if passes > 1:
        net.collect_params().setattr("grad_req", "add")
    while True:
        for context in contexts * passes:
            loss_of(net, context).backward()
        for each in net.collect_params().values():
            total = sum(gradient.asnumpy() for gradient in each.list_grad())
            each.set_data(each.list_data()[0] - LR * mx.nd.array(total))
        if passes > 1:
            net.collect_params().zero_grad()
        yield


def assigned_by_hand(net):
    trainer = sgd(net.collect_params())
    while True:
        loss_of(net).backward()
        for each in net.collect_params().values():
            each.grad()[:] = np.random.randn(*each.shape)
        trainer.step(1)
        yield


LOOPS = {
    "plain": plain,
    "accumulation": accumulation,
    "clipping": clipping,
    "two_trainers": two_trainers,
    "amp": scaled,
    "amp_unscaled": lambda net: scaled(net, unscale=True),
    "assigned_by_hand": assigned_by_hand,
    "no_trainer": no_trainer,
    "no_trainer_add": lambda net: no_trainer(net, passes=2),
    "contexts_no_trainer": lambda net: no_trainer(net, CPUS),
    "contexts_on_kvstore": lambda net: two_contexts(net, update_on_kvstore=True),
    "contexts_summed": lambda net: two_contexts(net, update_on_kvstore=False),
    "contexts_split_step": lambda net: two_contexts(net, True, update_on_kvstore=False),
}


def run(name, attach, hybridize=False):
    net = mlp(CPUS if name.startswith("contexts") else CPUS[:1], hybridize)
    logger = attach(net)  # The parameters are not initialised yet.
    net(mx.nd.ones((1, 4)))
    history = [weights_of(net)]
    history += [weights_of(net) for _, _ in zip(range(4), LOOPS[name](net))]
    if logger:
        logger.close()
    return history, mx.nd.random.uniform().asscalar()


def assert_gradients(one, before, after):
    assert one.names() == list(before)
    for name in before:
        truth = (before[name] - after[name]) / LR
        assert_histogram(one.gradient(name), truth, rtol=1e-3, atol=3e-6)


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["default", "everything"])
@pytest.mark.parametrize("hybridize", [False, True], ids=["imperative", "hybridized"])
@pytest.mark.parametrize("name", LOOPS)
def test_each_update_logs_the_true_gradient_and_changes_no_bit(
    tmp_path, name, hybridize, options, notices
):
    history, random = run(name, GradLogger(tmp_path, **options).attach, hybridize)
    records = logged(tmp_path)
    assert [one.step for one in records] == [0, 1, 2, 3]
    for one, before, after in zip(records, history, history[1:]):
        assert_gradients(one, before, after)
    if options:
        before, after = (weights["2.weight"] for weights in history[:2])
        assert_histogram(records[0].histograms["weights/2.weight"], before)
        ratio = np.linalg.norm(after - before) / np.linalg.norm(before)
        assert records[0].scalars["update_ratio/2.weight"] == pytest.approx(ratio, rel=1e-5)
    assert notices() == []
    np.testing.assert_equal((history, random), run(name, lambda net: None, hybridize))


@pytest.mark.parametrize(
    ("clipped", "unclipped"),
    [("clipping", "plain"), ("amp_unscaled", "amp"), ("contexts_summed", "contexts_summed")],
)
def test_when_backward_logs_the_unscaled_sum_before_clipping(tmp_path, clipped, unclipped):
    run(clipped, GradLogger(tmp_path, when="backward", every=2).attach)
    history, _ = run(unclipped, lambda net: None)
    records = logged(tmp_path)
    assert [one.step for one in records] == [0, 2]
    for one in records[:1] if clipped == "clipping" else records:
        assert_gradients(one, *history[one.step : one.step + 2])


@pytest.mark.parametrize(
    "options",
    [{}, {"kvstore": None}, {"update_on_kvstore": False}, {"kvstore": "local"}],
    ids=str,
)
def test_gradients_of_1_and_10_on_two_contexts_log_11(tmp_path, options):
    net = gluon.nn.Dense(1, in_units=1, use_bias=False)
    net.initialize(ctx=CPUS)
    trainer, by_hand = sgd(net.collect_params(), **options), GradLogger(tmp_path / "by hand")
    with GradLogger(tmp_path / "attached").attach(net), by_hand:
        for _ in range(2):
            for context, value in zip(CPUS, (1, 10)):
                with autograd.record():
                    net(mx.nd.full((1, 1), value, context)).backward()
            by_hand.log(net)
            trainer.step(32)
            by_hand.log(net)
    assert [one.gradient("weight").max for one in logged(tmp_path)] == [11] * 6
