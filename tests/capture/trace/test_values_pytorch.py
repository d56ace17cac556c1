"""The trace against values worked out beside the loop."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import gradlog
from gradlog import GradLogger
from gradlog.capture import clips
from gradlog.kernels.pytorch import kernels
from tests.support.device import DEVICE, ON_CARD
from tests.support.events import events, logged, steps
from tests.support.models import LR, loss_of, mlp, sgd, train, weights_of
from tests.support.traces import Truth, joint, norms_of
from tests.support.waiting import eventually
from tests.support.warm import run_warm

UPDATES = 30


def each_gradient(edit):
    return lambda net, step: [edit(each.grad) for each in net.parameters()]


def late_and_by_hand(net, step):
    if step in (17, 26):
        net[3].weight.grad.mul_(0.01)


CLIPS = {
    "none": lambda net, step: None,
    "norm": lambda net, step: nn.utils.clip_grad_norm_(net.parameters(), 0.02 * (step % 9 + 1)),
    "inf_norm": lambda net, step: nn.utils.clip_grad_norm_(net.parameters(), 0.01, float("inf")),
    "part": lambda net, step: nn.utils.clip_grad_norm_(net[3:].parameters(), 0.01),
    "each": lambda net, step: [nn.utils.clip_grad_norm_(p, 0.01) for p in net.parameters()],
    "value": lambda net, step: nn.utils.clip_grad_value_(net.parameters(), 0.003),
    "value_then_norm": lambda net, step: [CLIPS[each](net, step) for each in ("value", "norm")],
    "hand": each_gradient(lambda gradient: gradient.clamp_(-0.003, 0.003)),
    "data": each_gradient(lambda gradient: gradient.data.clamp_(-0.003, 0.003)),
    "late_and_by_hand": late_and_by_hand,
}


def loop(net, clip="none", passes=(1,), scaled=None, unscale=True, overflow_at=()):
    optimizer, truth = sgd(net, fused=scaled == "fused"), Truth()
    scaler = torch.amp.GradScaler(DEVICE, growth_interval=7, enabled=scaled is not None)
    for step, count in zip(range(UPDATES), itertools.cycle(passes)):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        scale, total = scaler.get_scale(), 0.0
        for _ in range(count):
            loss = (loss_of(net) + 1) * (1e37 if step in overflow_at else 1)
            total += loss.item()
            scaler.scale(loss).backward()
        before = norms_of(net, scale)
        if unscale:
            scaler.unscale_(optimizer)
        CLIPS[clip](net, step)
        if step not in overflow_at:
            truth.add(before, norms_of(net, 1.0 if unscale else scale), total)
        scaler.step(optimizer)
        scaler.update()
    return truth


def traced(logdir, options=(), **how):
    net, bare = mlp(), mlp()
    torch.manual_seed(1)
    with GradLogger(logdir, **{"every": 1000, **dict(options)}).attach(net):
        truth = loop(net, **how)
    torch.manual_seed(1)
    loop(bare, **how)
    torch.testing.assert_close(weights_of(net), weights_of(bare), rtol=0, atol=0)
    return truth.assert_traced(logdir)


@pytest.mark.parametrize("passes", [(1,), (3,)], ids=str)
@pytest.mark.parametrize("clip", CLIPS)
def test_norms_are_from_before_clipping_of_any_kind(tmp_path, clip, passes, notices):
    trace = traced(tmp_path, clip=clip, passes=passes)
    assert trace.names == [name for name, _ in mlp().named_parameters()]
    assert (trace.lr == LR).all() and (trace.loss_scale == 1).all() and notices() == []
    assert (trace.clip == 1).all() == (clip == "none")


@pytest.mark.parametrize("clip", ["none", "norm", "value", "hand", "data"])
def test_the_number_of_micro_batches_may_vary(tmp_path, clip):
    traced(tmp_path, clip=clip, passes=(4, 4, 4, 2, 5, 1))


@pytest.mark.parametrize(
    "options", [{"every": 1}, {"every": "auto", "when": "backward", "guard": True}]
)
def test_logged_steps_and_the_guard_change_nothing_in_the_trace(tmp_path, options):
    traced(tmp_path, options, clip="norm", passes=(2,), scaled="unfused")


@pytest.mark.parametrize("unscale", [True, False])
@pytest.mark.parametrize("clip", ["none", "norm", "hand"])
@pytest.mark.parametrize("scaled", ["fused", "unfused"])
def test_a_loss_scale_is_taken_out_and_overflows_are_counted(
    tmp_path, scaled, clip, unscale, notices
):
    overflow_at = () if clip == "hand" and not unscale else (0, 1, 20)
    trace = traced(
        tmp_path,
        clip=clip,
        passes=(2, 2, 1),
        scaled=scaled,
        unscale=unscale,
        overflow_at=overflow_at,
    )
    if overflow_at:
        assert trace.overflows[~trace.skipped].tolist() == [2] * 18 + [3] * 9
        assert trace.loss_scale[~trace.skipped][0] == 2.0**14
    is_mistake = clip == "norm" and not unscale
    assert ["unscale_" in each for each in notices()] == [True] * is_mistake
    assert not trace.nonfinite[~trace.skipped].any()


def test_the_default_schedule_changes_nothing_in_the_trace(tmp_path):
    traced(tmp_path, {"every": "auto"}, clip="norm", passes=(2,), scaled="fused")


@pytest.mark.parametrize(
    ("clip", "is_large", "reads"),
    [("none", False, 5), ("norm", False, 6), ("norm", True, 5), ("value", True, 6)],
)
def test_each_pass_and_the_update_take_one_read(tmp_path, monkeypatch, clip, is_large, reads):
    if is_large:
        monkeypatch.setattr(clips, "MANY_VALUES", 1)
    net, calls, norms = mlp(), [], kernels.norms
    with GradLogger(tmp_path, every=1000).attach(net):
        loop(net, clip, (4,), "unfused")
        monkeypatch.setattr(
            kernels, "norms", lambda tensors: calls.append(len(tensors) > 1) or norms(tensors)
        )
        loop(net, clip, (4,), "unfused")
    # On a card a clipping by norm is read too, and so are the weights and the start of a pass.
    assert len(calls) - sum(calls) == UPDATES  # one tensor's weights, after the update
    assert sum(calls) == ((10 if clip != "none" else 9) if ON_CARD else reads) * UPDATES


def test_a_closure_is_traced_at_its_first_evaluation(tmp_path):
    net, truth, inputs = mlp().eval(), Truth(), torch.randn(6, 4)
    # With no line search, clipped gradients can drive LBFGS to NaN.
    options = {"lr": 0.1, "max_iter": 3, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS(net.parameters(), **options)

    def closure():
        optimizer.zero_grad()
        loss = (net(inputs) - 1).square().mean()
        loss.backward()
        before = norms_of(net)
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        if len(truth.norm) == step:
            truth.add(before, norms_of(net), loss.item())
        return loss

    with GradLogger(tmp_path, every=1000).attach(net):
        for step in range(14):  # noqa: B007
            optimizer.step(closure)
    truth.assert_traced(tmp_path)


def test_optimizers_share_a_row_and_keep_their_places_among_the_rates(tmp_path):
    net, truth = mlp(), Truth()
    first = torch.optim.SGD(
        [{"params": net[0].parameters()}, {"params": net[3].parameters(), "lr": 0.2}], 0.1
    )
    second = torch.optim.SGD(net[5].parameters(), torch.tensor(0.25))
    with GradLogger(tmp_path, every=1000).attach(net):
        for step in range(14):
            net.zero_grad()
            (loss := loss_of(net)).backward()
            before = norms_of(net)
            nn.utils.clip_grad_norm_(net[5].parameters(), 0.01)
            after = norms_of(net)
            first.param_groups[0]["lr"] = 0.01 * step
            first.step()
            if step == 12:
                before[4:] = after[4:] = np.nan
            else:
                second.step()
            truth.add(before, after, loss.item())
    rates = truth.assert_traced(tmp_path).lr
    np.testing.assert_allclose(
        rates[11:], [[0.11, 0.2, 0.25], [0.12, 0.2, np.nan], [0.13, 0.2, 0.25]], 1e-6
    )


def test_each_network_of_a_gan_has_its_own_loss(tmp_path):
    nets = {"G": mlp(), "D": nn.Linear(2, 1)}
    optimizers, truths = {name: sgd(net) for name, net in nets.items()}, {"G": [], "D": []}
    with GradLogger(tmp_path, every=1000).attach(nets["G"], "G").attach(nets["D"], "D"):
        for name in "GDD" * 6:
            fake = nets["G"](torch.randn(6, 4))
            optimizers[name].zero_grad()
            loss = nets["D"](fake if name == "G" else fake.detach()).square().mean()
            loss.backward()
            truths[name].append((loss.item(), joint(norms_of(nets[name]))))
            optimizers[name].step()
    for name, truth in truths.items():
        trace = gradlog.read(tmp_path)["."].trace.of_model(name)
        np.testing.assert_allclose(np.column_stack([trace.loss, trace.global_norm]), truth, 3e-4)


@pytest.mark.parametrize("compiled", ["model", "clip", "step"])
def test_compiled_training_is_traced(tmp_path, compiled):
    torch.compiler.reset()
    net, twin, truth = mlp().eval(), mlp().eval(), Truth()
    optimizer, twin_optimizer = sgd(net), sgd(twin)
    model = torch.compile(net, backend="aot_eager") if compiled == "model" else net

    def clip():
        nn.utils.clip_grad_norm_(list(net.parameters()), 0.05)

    def step(inputs):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        clip()
        optimizer.step()

    clip = torch.compile(clip, backend="aot_eager", fullgraph=True) if compiled == "clip" else clip
    step = torch.compile(step, backend="aot_eager") if compiled == "step" else step
    with GradLogger(tmp_path, every=1000).attach(net):
        for index, inputs in enumerate(torch.randn(14, 6, 4)):
            with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
                step(inputs)
            twin.zero_grad()
            (loss := twin(inputs).square().mean()).backward()
            before = norms_of(twin)
            nn.utils.clip_grad_norm_(twin.parameters(), 0.05)
            truth.add(before, norms_of(twin), loss.item())
            twin_optimizer.step()
    truth.assert_traced(tmp_path)


def test_an_optimizer_in_backward_is_traced(tmp_path):
    net, truth, seen = mlp(), Truth(), {}
    optimizers = {each: torch.optim.SGD([each], LR) for each in net.parameters()}

    def update(parameter):
        seen[parameter] = parameter.grad.norm().item()
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for each in net.parameters():
        each.register_post_accumulate_grad_hook(update)
    with GradLogger(tmp_path, every=1000).attach(net):
        for _ in range(5):
            (loss := loss_of(net)).backward()
            truth.add(*[[seen[each] for each in net.parameters()]] * 2, loss.item())
    truth.assert_traced(tmp_path)


def test_a_loop_with_no_optimizer_is_traced_and_a_warm_up_is_not(tmp_path):
    net, truth = mlp(), Truth()
    with GradLogger(tmp_path / "by hand", every=1000).attach(net):
        for _ in range(50):
            net.zero_grad()
            losses = [loss_of(net) for _ in range(2)]
            for loss in losses:
                loss.backward()
            truth.add(norms_of(net), norms_of(net), sum(losses).item())
            for each in net.parameters():
                each.data.sub_(LR * each.grad)
    truth.assert_traced(tmp_path / "by hand")
    optimizer = sgd(net)
    with GradLogger(tmp_path / "warm-up").attach(net):
        for _ in range(50):
            optimizer.zero_grad()
            loss_of(net).backward()
        train(net, 2, optimizer)
    assert gradlog.read(tmp_path)["warm-up"].trace.steps.tolist() == [0, 1]


def test_master_weights_are_traced_from_before_their_clipping(tmp_path):
    net, truth = mlp().bfloat16(), Truth()
    masters = nn.ParameterList(each.detach().float() for each in net.parameters())
    optimizer = sgd(masters)
    with GradLogger(tmp_path, every=1000).attach(net):
        for _ in range(14):
            net.zero_grad()
            (loss := net(torch.randn(6, 4).bfloat16()).float().square().mean()).backward()
            for each, master in zip(net.parameters(), masters):
                master.grad = each.grad.float()
            before = norms_of(masters)
            nn.utils.clip_grad_norm_(masters.parameters(), 0.05)
            truth.add(before, norms_of(masters), loss.item())
            optimizer.step()
            for each, master in zip(net.parameters(), masters):
                each.data.copy_(master)
    truth.assert_traced(tmp_path)


def test_updates_that_share_the_users_step_each_get_a_row(tmp_path):
    net, own = mlp(), [0]
    with GradLogger(tmp_path, step=lambda: own[0]).attach(net):
        for own[0] in (2048, 4096):
            train(net, 3)
    assert gradlog.read(tmp_path)["."].trace.steps.tolist() == [2048] * 3 + [4096] * 3


def test_a_scale_is_taken_out_when_the_loop_unscales_and_steps_by_itself(tmp_path):
    net, truth, scaler = mlp(), Truth(), torch.amp.GradScaler(DEVICE, init_scale=1024.0)
    optimizer = sgd(net)
    with GradLogger(tmp_path, every=1000).attach(net):
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale(loss := loss_of(net)).backward()
            scaler.unscale_(optimizer)
            truth.add(norms_of(net), norms_of(net), loss.item())
            optimizer.step()
            scaler.update()
    assert (truth.assert_traced(tmp_path).loss_scale == 1024).all()


def test_the_loss_covers_the_passes_that_made_the_gradient(tmp_path):
    net, truth = mlp(), Truth()
    optimizer = sgd(net)
    with GradLogger(tmp_path, every=1000).attach(net):
        for _ in range(4):
            (100 * loss_of(net)).backward()
            for each in net.parameters():
                each.grad.data.zero_()
            total = 0.0
            for _ in range(2):
                with torch.no_grad():
                    net[0].weight.clamp_(-0.4, 0.4)
                (loss := loss_of(net)).backward()
                total += loss.item()
            truth.add(norms_of(net), norms_of(net), total)
            optimizer.step()
    truth.assert_traced(tmp_path)


def test_gradients_made_in_inference_mode_are_logged(tmp_path, notices):
    net = mlp()
    optimizer = sgd(net)
    with GradLogger(tmp_path).attach(net):
        for _ in range(3):
            loss_of(net).backward()
            with torch.inference_mode():
                for each in net.parameters():
                    each.grad = torch.ones_like(each)
            optimizer.step()
            optimizer.zero_grad()
    assert (steps(tmp_path), notices()) == ([0, 1, 2], [])


def test_assigned_gradients_have_no_loss(tmp_path):
    net = mlp()
    with GradLogger(tmp_path).attach(net):
        for each in net.parameters():
            each.grad = torch.ones_like(each)
        sgd(net).step()
    trace = gradlog.read(tmp_path)["."].trace
    assert np.isnan(trace.loss).all() and trace.global_norm[0] == pytest.approx(130**0.5, 3e-4)


def tags_in(logdir):
    return {value.tag for event in events(logdir) for value in event.summary.value}


def test_the_stock_scalars_have_a_point_for_each_update(tmp_path):
    trace = traced(tmp_path, {"tags": "gradlog"}, clip="norm")
    points = [(e.step, v.tag, v.simple_value) for e in events(tmp_path) for v in e.summary.value]
    for tag, values in {
        "loss": trace.loss,
        "norm_before_clipping": trace.global_norm,
        "clip": trace.clip,
    }.items():
        own = [(step, value) for step, each, value in points if each == f"gradlog/{tag}"]
        np.testing.assert_allclose(own, list(enumerate(values)), rtol=3e-4)


@pytest.mark.parametrize(
    ("tags", "families"),
    [
        (None, {"gradients", "weights", "update_ratio", "activation_gradients", "gradlog"}),
        (
            "all",
            {
                "gradients",
                "grad_norm",
                "weights",
                "update_ratio",
                "activation_gradients",
                "gradlog",
            },
        ),
        (["gradients", "update_ratio"], {"gradients", "update_ratio"}),
        ("gradlog", {"gradlog"}),
        ("overview", {"gradlog"}),
        ([], set()),
    ],
)
def test_tags_choose_the_stock_families_and_the_reader_loses_nothing(tmp_path, tags, families):
    net = mlp()
    with GradLogger(tmp_path, tags=tags, weights=True, updates=True, activations=True).attach(net):
        train(net, 2)
    own = {f"gradlog/{tag}" for tag in ("record", "trace", "observation", "start")}
    stock = tags_in(tmp_path) - own
    assert {tag.partition("/")[0] for tag in stock} == families
    run = gradlog.read(tmp_path)["."]
    assert run.stat("update_ratio").shape == run.trace.norm.shape == (2, 6)


def test_without_the_trace_only_logged_steps_are_written(tmp_path):
    net = mlp()
    with GradLogger(tmp_path, trace=False).attach(net):
        train(net, 12)
    assert {event.step for event in events(tmp_path)} == set(range(11))
    assert len(logged(tmp_path)) == 11 and "gradlog/trace" not in tags_in(tmp_path)


def test_the_trace_takes_at_most_6_bytes_a_tensor_and_200_a_step(tmp_path):
    net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(50)))
    with GradLogger(tmp_path, every=1000, start_step=1).attach(net) as logger:
        for _ in range(40):
            train(net)
            logger.flush()
    assert next(tmp_path.iterdir()).stat().st_size <= 40 * (6 * 100 + 200)


def test_the_trace_reaches_the_disk_with_no_flush(tmp_path):
    net = mlp()
    with GradLogger(tmp_path, every=1000).attach(net):
        train(net, 5)
        eventually(lambda: [len(run.trace) for run in gradlog.read(tmp_path).runs.values()] == [5])


@pytest.mark.slow
def test_the_trace_reaches_the_disk_after_an_exception(tmp_path):
    script = """
        import sys
        from gradlog import GradLogger
        from tests.support.models import mlp, train
        net = mlp()
        GradLogger(sys.argv[1], every=1000).attach(net)
        train(net, 7)
        raise RuntimeError
    """
    run_warm(script, tmp_path, check=False)
    assert (steps(tmp_path), len(gradlog.read(tmp_path)["."].trace)) == ([0], 7)
