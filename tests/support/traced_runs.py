"""Longer training runs on which the rules for spikes and divergence are judged.

A case is a function of `attach`. The thresholds were set on the cases in `TUNED`. Those in
`HELD_OUT` were written afterwards; move one to `TUNED` if a rule is ever changed to suit it.
"""

import copy
import math
import warnings
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from gradlog import GradLogger, read
from tests.support.trainings import (
    TEXT,
    Recurrent,
    adam,
    classify,
    cnn,
    digits,
    mlp,
    passages,
    predict_characters,
    regress,
    resnet,
    sgd,
)

TUNED, HELD_OUT = {}, {}


@dataclass
class Case:
    train: object
    kind: str | None = None  # None for a healthy run
    layer: str = ""
    first: int = 0  # the finding must be dated from `first` to `last`
    last: int = 0
    mover: str = ""
    also: tuple = ()  # other kinds that the fault really brings about

    def is_met_by(self, findings):
        alarms = [one for one in findings if one.reaches("warning") and one.kind not in self.also]
        if [one.kind for one in alarms] != [self.kind] * bool(self.kind):
            return False
        return all(
            one.name.startswith(self.layer)
            and self.first <= one.step <= max(self.first, self.last)
            and self.mover in one.message
            for one in alarms
        )


def findings_of(case, logdir, seed=0):
    """The findings of the plain one-liner's log, and the kinds that it warned of while training."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with GradLogger(logdir) as logger:
            case.train(logger.attach)
    lines = " ".join(str(one.message) for one in caught)
    told = [kind for kind in ("exploding", "diverging") if f"{kind} at step" in lines]
    return read(logdir)["."].findings, told


def case(cases, *expected, **more):
    def register(train):
        cases[train.__name__] = Case(train, *expected, **more)
        return train

    return register


def update(net, optimizer, loss, clip=None):
    optimizer.zero_grad()
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(net.parameters(), clip)
    optimizer.step()


def run(attach, net, optimizer, steps, loss=classify, rate=None, clip=None):
    """`rate` gives each step's factor on the optimizer's rate."""
    attach(net)
    base = optimizer.param_groups[0]["lr"]
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = base * (rate(step) if rate else 1)
        update(net, optimizer, loss(net, step), clip)


def ramp(start, length, factor):
    return lambda step: factor ** min(1, max(0, step - start) / length)


def in_batches(size):
    def loss(net, step):
        images, labels = digits(size)
        return F.cross_entropy(net(images), labels)

    return loss


def small(*widths, activation=nn.ReLU):
    layers = [m for pair in pairwise(widths) for m in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, 32), nn.Linear(32, 256)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True, norm_first=True)

    def forward(self, text):
        mask = torch.ones(text.shape[1], text.shape[1], dtype=torch.bool).triu(1)
        return self.head(F.layer_norm(self.block(self.embedding(text), mask), (32,)))


def adversaries(attach, steps, real, critic_loss, generator_loss, rate, after=lambda critic: None):
    size = real().shape[1]
    generator, critic = small(8, 32, 32, size), small(size, 32, 32, 1, activation=nn.LeakyReLU)
    forger, judge = (
        torch.optim.Adam(n.parameters(), rate, (0.5, 0.999)) for n in (generator, critic)
    )
    attach(generator, "generator")
    attach(critic, "critic")
    for _ in range(steps):
        fake = generator(torch.randn(64, 8))
        update(critic, judge, critic_loss(critic(real()), critic(fake.detach())))
        after(critic)
        update(generator, forger, generator_loss(critic(fake)))


def logistic(real, fake):
    return F.softplus(-real).mean() + F.softplus(fake).mean()


def ring():
    angles = torch.randint(8, (64, 1)) * math.pi / 4
    return 2 * torch.cat([angles.cos(), angles.sin()], 1) + 0.05 * torch.randn(64, 2)


def q_learning(attach, steps, period, criterion):
    """Every reward is near 1, so the values and the loss climb with each copy to the target."""
    net = small(4, 32, 32, 2)
    target, optimizer = copy.deepcopy(net), adam(net)
    attach(net)
    for step in range(steps):
        state = torch.randn(32, 4)
        following = 0.9 * state + 0.3 * torch.randn(32, 4)
        with torch.no_grad():
            value = 1 + 0.99 * target(following).amax(1) * (following[:, 0].abs() < 2)
        update(net, optimizer, criterion(net(state)[torch.arange(32), torch.arange(32) % 2], value))
        if step % period == 0:
            target.load_state_dict(net.state_dict())


@case(TUNED)
def classifier_trained_to_zero_loss(attach):
    net = mlp(3)
    run(attach, net, adam(net, 3e-3), 1500, in_batches(32))


@case(TUNED)
def batches_of_two(attach):
    net = mlp(3)
    run(attach, net, adam(net), 1500, in_batches(2))


@case(TUNED)
def warm_up_and_cosine(attach):
    net = Attention()
    rate = lambda step: min(step / 50, (1 + math.cos(math.pi * step / 300)) / 2)  # noqa: E731
    run(attach, net, adam(net, 1e-2), 300, predict_characters, rate, clip=1.0)


@case(TUNED)
def warm_restarts(attach):
    net = mlp(3)
    rate = lambda step: (1 + math.cos(math.pi * (step % 150) / 150)) / 2  # noqa: E731
    run(attach, net, sgd(net, 0.1, 0.9), 630, rate=rate)


@case(TUNED)
def escape_from_a_plateau(attach):
    net = mlp(7)
    run(attach, net, sgd(net, 0.05, 0.9), 600)


@case(TUNED)
def gan_on_a_ring(attach):
    adversaries(attach, 800, ring, logistic, lambda fake: F.softplus(-fake).mean(), 1e-3)


@case(TUNED)
def policy_gradient(attach):
    def loss(net, step):
        images, labels = digits(16)
        policy = torch.distributions.Categorical(logits=net(images))
        action = policy.sample()
        reward = (action == labels).float()
        return -(policy.log_prob(action) * (reward - reward.mean())).mean()

    net = mlp(3)
    run(attach, net, adam(net), 800, loss)


@case(TUNED)
def q_learning_with_huber_loss(attach):
    q_learning(attach, 1000, 50, F.smooth_l1_loss)


@case(TUNED)
def likelihood_that_turns_negative(attach):
    def loss(net, step):
        inputs = torch.randn(64, 4)
        mean, log_deviation = net(inputs).T
        target = inputs.sum(1).sin() / 4 + 0.05 * torch.randn(64)
        return (((target - mean) / log_deviation.exp()) ** 2 / 2 + log_deviation).mean()

    net = small(4, 32, 32, 2)
    run(attach, net, adam(net), 800, loss)


@case(TUNED)
def penalty_every_sixteenth_step(attach):
    def loss(net, step):
        return classify(net, step) + (step % 16 == 15) * 2 * net[0].weight.square().sum()

    net = mlp(3)
    run(attach, net, adam(net), 300, loss)


@case(TUNED)
def body_unfrozen_late(attach):
    def loss(net, step):
        net[:-1].requires_grad_(step >= 100)
        return classify(lambda images: net(images * 10), step)

    net = mlp()
    run(attach, net, adam(net), 200, loss)


@case(TUNED, "exploding", "4.", 437)
def penalty_on_one_layer_under_clipping(attach):
    def loss(net, step):
        return classify(net, step) + (step == 437) * net[4].weight.abs().sum()

    net = mlp()
    run(attach, net, adam(net), 460, loss, clip=1.0)


@case(TUNED, "exploding", "4.", 153)
def spike_that_backward_carries_to_the_input(attach):
    def loss(net, step):
        images, labels = digits()
        hidden = net[:5](images)
        hidden.register_hook(lambda gradient: gradient * (100 if step == 153 else 1))
        return F.cross_entropy(net[5:](hidden), labels)

    net = mlp()
    run(attach, net, adam(net), 200, loss, clip=1.0)


@case(TUNED, "exploding", "", 211)
def batch_that_was_not_normalised(attach):
    def loss(net, step):
        return classify(lambda images: net(images * (255 if step == 211 else 1)), step)

    net = mlp()
    run(attach, net, adam(net), 260, loss, clip=1.0)


@case(TUNED, "diverging", "", 60, 100, "rate moved first")
def warm_up_into_too_high_a_rate(attach):
    net = Attention()
    run(attach, net, adam(net, 1e-2), 130, predict_characters, ramp(60, 30, 200), clip=1.0)


@case(TUNED, "diverging", "", 150, 160, "rate moved first", ("dead", "vanishing", "nonfinite"))
def rate_that_jumps_on_resuming(attach):
    net = mlp()
    run(attach, net, adam(net, 3e-3), 230, rate=lambda step: 100 if step >= 150 else 1)


@case(TUNED, "diverging", "", 200, 201)
def labels_that_turn_random(attach):
    def loss(net, step):
        images, labels = digits()
        return F.cross_entropy(net(images), labels if step < 200 else labels.roll(1))

    net = mlp(3)
    run(attach, net, adam(net, 3e-3), 300, loss, clip=1.0)


@case(TUNED, "diverging", "", 100, 140)
def inputs_that_keep_growing(attach):
    def loss(net, step):
        return regress(lambda images: net(images * ramp(100, 100, 3000)(step)), step)

    net = mlp(3)
    run(attach, net, adam(net), 200, loss, clip=1.0)


@case(TUNED, "diverging", "", 100, 500, "rate moved first", ("dead", "vanishing"))
def rate_that_creeps_up(attach):
    net = mlp(3, nn.Tanh)
    run(attach, net, adam(net, 3e-3), 600, rate=ramp(100, 500, 300), clip=1.0)


@case(TUNED, "diverging", "", 1, 10)
def no_warm_up_at_too_high_a_rate(attach):
    net = Attention()
    run(attach, net, adam(net, 3.0), 60, predict_characters, clip=1.0)


@case(HELD_OUT)
def cnn_with_one_cycle(attach):
    net = cnn(nn.BatchNorm2d)
    rate = lambda step: min(0.04 + step / 90, (300 - step) / 210)  # noqa: E731
    run(attach, net, sgd(net, 0.05, 0.9), 300, in_batches(16), rate)


@case(HELD_OUT)
def residual_net_with_step_decay(attach):
    net = resnet(gamma=0.0)
    run(attach, net, sgd(net, 0.02, 0.9), 240, in_batches(8), lambda step: 0.1 ** (step // 80))


@case(HELD_OUT)
def lstm_with_growing_sequences(attach):
    def loss(net, step):
        text = passages(torch.tensor(list(TEXT[:5000].encode())), 4, 4 + step // 12)
        return F.cross_entropy(net(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())

    net = Recurrent()
    run(attach, net, adam(net, 5e-3), 300, loss, clip=1.0)


@case(HELD_OUT)
def regression_on_single_examples(attach):
    def loss(net, step):
        inputs = torch.randn(1, 4)
        return F.mse_loss(net(inputs), inputs[:, :1] * inputs[:, 1:2])

    net = small(4, 32, 32, 1)
    run(attach, net, adam(net), 1500, loss)


@case(HELD_OUT)
def full_batch_fit_to_rounding(attach):
    net, inputs = small(4, 16, 1, activation=nn.Tanh), torch.randn(8, 4)
    loss = lambda net, step: F.mse_loss(net(inputs), inputs[:, :1].sin())  # noqa: E731
    run(attach, net, adam(net, 1e-2), 1200, loss)


@case(HELD_OUT)
def wasserstein_gan(attach):
    def clamp(critic):
        for weight in critic.parameters():
            weight.data.clamp_(-0.1, 0.1)

    critic_loss = lambda real, fake: fake.mean() - real.mean()  # noqa: E731
    adversaries(attach, 600, ring, critic_loss, lambda fake: -fake.mean(), 5e-4, clamp)


@case(HELD_OUT)
def gan_on_digits(attach):
    real = lambda: digits()[0]  # noqa: E731
    adversaries(attach, 600, real, logistic, lambda fake: F.softplus(-fake).mean(), 1e-3)


@case(HELD_OUT)
def q_learning_with_squared_loss(attach):
    q_learning(attach, 1000, 100, F.mse_loss)


@case(HELD_OUT)
def autoencoder_with_annealed_penalty(attach):
    def loss(net, step):
        images = digits()[0]
        mean, log_variance = net[0](images).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        penalty = (mean**2 + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        return (net[1](code) - images).square().sum(1).mean() + min(1, step / 400) * penalty

    net = nn.ModuleList([small(64, 64, 16), small(8, 64, 64)])
    run(attach, net, adam(net, 3e-3), 500, loss)


@case(HELD_OUT)
def heads_for_common_and_rare_tasks(attach):
    def loss(net, step):
        head = 1 + int(torch.multinomial(torch.tensor([0.85, 0.13, 0.02]), 1))
        return classify(nn.Sequential(net[0], nn.ReLU(), net[head]), step)

    net = nn.ModuleList([small(64, 64, 64), *(nn.Linear(64, 10) for _ in range(3))])
    run(attach, net, adam(net), 800, loss)


def with_gradient_scaled(name, when, factor, loss):
    def scaled(net, step):
        if not step:
            net.get_parameter(name).register_hook(lambda gradient: gradient * scaled.factor)
        scaled.factor = factor if step == when else 1
        return loss(net, step)

    return scaled


@case(HELD_OUT, "exploding", "block.linear1", 173)
def spike_in_a_transformers_feed_forward(attach):
    net = Attention()
    loss = with_gradient_scaled("block.linear1.weight", 173, 100, predict_characters)
    run(attach, net, adam(net, 3e-3), 200, loss, clip=1.0)


@case(HELD_OUT, "exploding", "lstm.weight_hh_l1", 87)
def spike_in_a_recurrent_weight(attach):
    net = Recurrent()
    loss = with_gradient_scaled("lstm.weight_hh_l1", 87, 200, predict_characters)
    run(attach, net, adam(net, 5e-3), 120, loss, clip=0.25)


@case(HELD_OUT, "exploding", "", 1111)
def one_wild_target(attach):
    def loss(net, step):
        inputs = torch.randn(32, 4)
        targets = inputs.sum(1, keepdim=True).tanh() + 0.1 * torch.randn(32, 1)
        targets[0] += 300 * (step == 1111)
        return F.mse_loss(net(inputs), targets)

    net = small(4, 32, 32, 1)
    run(attach, net, adam(net), 1150, loss, clip=1.0)


@case(HELD_OUT, "exploding", "", 141)
def loss_summed_once_in_place_of_averaged(attach):
    net = cnn(nn.BatchNorm2d)
    loss = lambda net, step: in_batches(32)(net, step) * (32 if step == 141 else 1)  # noqa: E731
    run(attach, net, sgd(net, 0.02, 0.9), 170, loss, clip=2.0)


@case(HELD_OUT, "exploding", "", 313, 315)
def three_corrupt_batches_in_a_row(attach):
    def loss(net, step):
        noise = 20 * (313 <= step <= 315)
        return classify(lambda images: net(images + noise * torch.randn_like(images)), step)

    net = mlp(3, nn.GELU)
    run(attach, net, adam(net), 380, loss, clip=1.0)


@case(HELD_OUT, "diverging", "", 80, 130, "rate moved first", ("dead", "vanishing"))
def lstm_with_a_schedule_that_climbs(attach):
    net = Recurrent()
    run(attach, net, adam(net, 1e-2), 180, predict_characters, ramp(80, 50, 300), clip=1.0)


@case(HELD_OUT, "diverging", "", 120, 160, "rate moved first", ("dead", "vanishing", "nonfinite"))
def cnn_with_momentum_and_a_rate_that_climbs(attach):
    net = cnn()
    run(attach, net, sgd(net, 0.05, 0.9), 220, in_batches(32), ramp(120, 40, 40), clip=1.0)


@case(HELD_OUT, "diverging", "", 150, 190)
def optimizer_that_starts_to_maximise(attach):
    net = mlp(3, nn.GELU)
    optimizer = adam(net)

    def loss(net, step):
        optimizer.param_groups[0]["maximize"] = step >= 150
        return classify(net, step)

    run(attach, net, optimizer, 240, loss, clip=1.0)


@case(HELD_OUT, "diverging", "", 100, 160)
def attention_whose_weights_keep_growing(attach):
    def loss(net, step):
        for weight in net.parameters():
            weight.data *= 1.06 if step >= 100 else 1
        return predict_characters(net, step)

    net = Attention()
    run(attach, net, adam(net, 3e-3), 190, loss, clip=1.0)


@case(HELD_OUT, "diverging", "", 5, 150, "rate moved first", ("dead", "vanishing", "nonfinite"))
def linear_warm_up_past_the_stable_rate(attach):
    net = mlp(3, nn.Tanh)
    run(attach, net, sgd(net, 6.0), 200, regress, lambda step: (step + 1) / 150, clip=5.0)
