"""Real training runs on which the findings are judged: healthy ones, and planted faults.

A case is a function of a `Trainer`. Images are scikit-learn's digits, and text is the help
topics that come with Python.
"""

import functools
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from gradlog import GradLogger

HEALTHY, FAULTS = {}, {}


def healthy(case):
    HEALTHY[case.__name__] = case
    return case


@dataclass
class Fault:
    case: object
    kind: str
    layer: str
    first: int  # the finding must be dated at a logged step from `first` to `last`
    last: int
    also: tuple  # other kinds that the fault really brings about


def fault(kind, layer, first=0, last=None, also=()):
    def register(case):
        FAULTS[case.__name__] = Fault(case, kind, layer, first, last or first, also)
        return case

    return register


@functools.cache
def _digits():
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images, dtype=torch.float32) / 8 - 0.6, torch.tensor(labels)


def digits(size=64):
    images, labels = _digits()
    chosen = torch.randint(len(images), (size,))
    return images[chosen], labels[chosen]


def classify(net, step):
    images, labels = digits()
    return cross_entropy(net(images), labels)


def regress(net, step):
    images, labels = digits()
    return mse_loss(net(images), torch.eye(10)[labels])


TEXT = " ".join(" ".join(topics.values()).split())[:40_000]


def passages(tokens, size, length):
    return tokens[torch.randint(len(tokens) - length, (size, 1)) + torch.arange(length)]


@functools.cache
def _characters():
    return torch.tensor(list(TEXT.encode()))


def predict_characters(net, step):
    text = passages(_characters(), 8, 25)
    return cross_entropy(net(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())


class Trainer:
    """Logs one training twice: at every step, and on the default schedule."""

    def __init__(self, logdir, steps):
        self.logdir, self.steps = logdir, steps

    def __call__(self, net, loss=classify, optimizer=None, clip=None, scaler=None, **options):
        optimizer = optimizer or sgd(net)
        scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        with (
            GradLogger(self.logdir / "dense", every=1, **options).attach(net),
            GradLogger(self.logdir / "sparse", **options).attach(net),
        ):
            for step in range(self.steps):
                net.zero_grad()
                scaler.scale(loss(net, step)).backward()
                if clip:
                    nn.utils.clip_grad_norm_(net.parameters(), clip)
                scaler.step(optimizer)
                scaler.update()


def sgd(net, rate=0.1, momentum=0.0):
    return torch.optim.SGD(net.parameters(), rate, momentum)


def adam(net, rate=1e-3):
    return torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], rate)


def mlp(depth=4, activation=nn.ReLU, bias=True):
    """Its linear layers are numbered 0, 2, 4 and so on."""
    hidden = [m for _ in range(depth - 1) for m in (nn.Linear(64, 64, bias), activation())]
    return nn.Sequential(*hidden, nn.Linear(64, 10, bias))


def cnn(norm=nn.Identity):
    """Its convolutions are numbered 1, 4 and 7, and each has a bias."""
    stages = [(nn.Conv2d(n, 8, 3, padding=1), norm(8), nn.ReLU()) for n in (1, 8, 8)]
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)), *sum(stages, ()), nn.Flatten(), nn.Linear(512, 10)
    )


class Residual(nn.Sequential):
    def forward(self, x):
        return torch.relu(x + super().forward(x))


def resnet(gamma):
    def block():
        convolutions = [nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(2)]
        norms = [nn.BatchNorm2d(8) for _ in range(2)]
        nn.init.constant_(norms[1].weight, gamma)
        return Residual(convolutions[0], norms[0], nn.ReLU(), convolutions[1], norms[1])

    stem = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3, padding=1)
    return nn.Sequential(*stem, *(block() for _ in range(4)), nn.Flatten(), nn.Linear(512, 10))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 32)
        self.lstm = nn.LSTM(32, 48, num_layers=2, batch_first=True)
        self.head = nn.Linear(48, 256)

    def forward(self, text):
        return self.head(self.lstm(self.embedding(text))[0])


def bert_from_scratch():
    """Its keys have a bias of their own, and most rows of its position embedding are unused."""
    from transformers import BertConfig, BertLMHeadModel

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = BertConfig(num_hidden_layers=3, is_decoder=True, **sizes)
    config.vocab_size = 256
    return BertLMHeadModel(config)


def distilgpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name).encode(TEXT[:3000]))

    def loss(net, step):
        text = passages(tokens, 1, 24)
        return net(text, labels=text).loss

    return AutoModelForCausalLM.from_pretrained(name).train(), loss


def in_float16(factor=1.0):
    def loss(net, step):
        images, labels = digits()
        with torch.autocast("cpu", torch.float16):
            return cross_entropy(net(images).float(), labels) * factor

    return loss


@healthy
def cnn_with_batch_norm(train):
    net = cnn(nn.BatchNorm2d)
    train(net, optimizer=sgd(net, 0.05, 0.9), weights=True, updates=True, activations=True)


@healthy
def residual_net_with_zero_gammas(train):
    net = resnet(gamma=0.0)
    train(net, optimizer=sgd(net, 0.02, 0.9))


@healthy
def residual_net_with_layer_scale(train):
    net = resnet(gamma=1e-6)
    train(net, optimizer=adam(net))


@healthy
def lstm(train):
    net = Recurrent()
    train(net, predict_characters, adam(net, 1e-2))


@healthy
def transformer_from_scratch(train):
    net = bert_from_scratch()
    loss = lambda net, step: predict_characters(lambda text: net(text).logits, step)  # noqa: E731
    train(net, loss, adam(net, 3e-3))


@healthy
def distilgpt2_fine_tune(train):
    net, loss = distilgpt2()
    train(net, loss, torch.optim.AdamW(net.parameters(), 5e-5, fused=True))


@healthy
def distilgpt2_lora(train):
    from peft import LoraConfig, get_peft_model

    net, loss = distilgpt2()
    net = get_peft_model(net, LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True))
    train(net, loss, adam(net, 2e-4))


@healthy
def relu_mlp(train):
    net = mlp(6)
    train(net, optimizer=adam(net, 3e-3))


@healthy
def zero_initialised_head(train):
    net = mlp()
    nn.init.zeros_(net[-1].weight)
    train(net, optimizer=adam(net, 1e-4))


@healthy
def regression_that_converges(train):
    net, inputs = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(256, 4)
    train(net, lambda net, step: mse_loss(net(inputs), inputs[:, :1] / 2), sgd(net, 0.2))


@healthy
def classifier_that_reaches_zero_loss(train):
    def loss(net, step):
        images, labels = digits()
        return cross_entropy(net(images[labels < 2]), labels[labels < 2])

    net = mlp(3)
    train(net, loss, adam(net, 1e-2))


@healthy
def float16_with_a_scaler(train):
    train(mlp(), in_float16(1e-4), scaler=torch.amp.GradScaler("cpu"))


@healthy
def layer_unfrozen_midway(train):
    def loss(net, step):
        net[:-1].requires_grad_(step >= 15)
        return classify(net, step)

    train(cnn(nn.BatchNorm2d), loss)


@healthy
def layers_dropped_at_random(train):
    def loss(net, step):
        kept = [m for m in net if not isinstance(m, Residual) or torch.rand(()) > 0.3]
        return classify(nn.Sequential(*kept), step)

    net = resnet(gamma=1.0)
    train(net, loss, sgd(net, 0.01))


def at_step(when, change, loss=classify):
    def changed(net, step):
        if step == when:
            with torch.no_grad():
                change(net)
        return loss(net, step)

    return changed


def kill(layer, share=1.0):
    return lambda net: net[layer].bias[: round(len(net[layer].bias) * share)].fill_(-50)


@fault("vanishing", "0")
def deep_sigmoid_stack(train):
    train(mlp(10, nn.Sigmoid))


@fault("vanishing", "0")
def deep_sigmoid_stack_with_adam(train):
    net = mlp(12, nn.Sigmoid)
    train(net, optimizer=adam(net))


@fault("vanishing", "0")
def sigmoid_stack_that_float32_flushes(train):
    train(mlp(60, nn.Sigmoid))


@fault("vanishing", "0")
def small_initialisation(train):
    net = mlp(8, nn.Tanh)
    for layer in net[::2]:
        nn.init.normal_(layer.weight, std=0.01)
    train(net)


@fault("vanishing", "0", 20)
def sigmoids_saturated_midway(train):
    train(mlp(3, nn.Sigmoid), at_step(20, lambda net: net[2].bias.fill_(-25)))


@fault("vanishing", "", 5, 20)
def loss_weight_that_decays(train):
    train(mlp(), lambda net, step: classify(net, step) * 0.4**step)


@fault("exploding", "", 1, 10, also=("nonfinite", "dead"))
def learning_rate_too_high(train):
    net = mlp()
    train(net, regress, sgd(net, 15))


@fault("exploding", "0", 1, 10)
def linear_model_that_diverges_slowly(train):
    net = nn.Sequential(nn.Linear(64, 10))
    images, labels = _digits()
    curvature = torch.linalg.matrix_norm(nn.functional.pad(images, (0, 1), value=1), 2) ** 2
    rate = 2.3 / (curvature.item() * 2 / 10 / len(images))
    train(net, lambda net, step: mse_loss(net(images), torch.eye(10)[labels]), sgd(net, rate))


@fault("exploding", "", 20)
def loss_spike(train):
    net = mlp()
    train(net, lambda net, step: classify(net, step) * (100 if step == 20 else 1), adam(net))


@fault("exploding", "", 20)
def batch_with_outliers(train):
    def loss(net, step):
        images, labels = digits()
        return cross_entropy(net(images * (1000 if step == 20 else 1)), labels)

    net = cnn()
    train(net, loss, adam(net))


@fault("growing", "18")
def large_initialisation(train):
    net = mlp(10)
    for layer in net[::2]:
        nn.init.normal_(layer.weight)
    train(net, optimizer=adam(net))


@fault("dead", "2")
def mlp_dead_from_the_start(train):
    train(mlp(), at_step(0, kill(2)))


@fault("dead", "2", 20)
def mlp_killed_midway(train):
    net = mlp(5)
    train(net, at_step(20, kill(2)), adam(net))


@fault("dead", "4")
def cnn_dead_from_the_start(train):
    train(cnn(), at_step(0, kill(4)))


@fault("dead", "4", 20)
def cnn_killed_midway(train):
    train(cnn(), at_step(20, kill(4)))


@fault("dead", "5", 20)
def batch_norm_killed_midway(train):
    train(cnn(nn.BatchNorm2d), at_step(20, kill(5)), weights=True)


@fault("dead", "2", 20)
def most_units_killed(train):
    train(mlp(), at_step(20, kill(2, share=0.9)))


def detached_from(when):
    def loss(net, step):
        cut = torch.Tensor.detach if step >= when else torch.Tensor.clone
        return classify(lambda images: net[4:](cut(net[:4](images))), step)

    return loss


@fault("no_gradient", "0")
def detached(train):
    train(mlp(), detached_from(0))


@fault("no_gradient", "0", 20)
def detached_midway(train):
    train(mlp(), detached_from(20))


@fault("no_gradient", "2")
def unused_layer(train):
    train(mlp(), lambda net, step: classify(net[:2] + net[4:], step))


@fault("no_gradient", "6")
def head_left_out_of_the_optimizer(train):
    net = mlp()
    train(net, optimizer=sgd(net[:-1]))


@fault("underflow", "0")
def autocast_without_a_scaler(train):
    train(mlp(), in_float16(1e-4))


@fault("underflow", "0")
def half_model_without_a_scaler(train):
    train(mlp().half(), in_float16(2e-5))


@fault("underflow", "0")
def loss_scale_too_low(train):
    train(mlp(), in_float16(1e-5), scaler=torch.amp.GradScaler("cpu", init_scale=8.0))


def nan_in_backward(when):
    """The square root of zero, just after layer 2, is finite and has an infinite slope."""

    def loss(net, step):
        def forward(images):
            hidden = net[:3](images)
            return net[3:](hidden + (hidden * 0).sqrt() if step == when else hidden)

        return classify(forward, step)

    return loss


@fault("nonfinite", "2", 20)
def nan_without_clipping(train):
    train(mlp(), nan_in_backward(20))


@fault("nonfinite", "2", 23)
def nan_with_clipping_and_the_guard(train):
    train(mlp(), nan_in_backward(23), clip=1.0, guard=True)


@fault("nonfinite", "2", 20)
def nan_with_clipping_and_activations(train):
    train(mlp(), nan_in_backward(20), clip=1.0, activations=True)


@fault("nonfinite", "4", 20)
def nan_in_a_weight(train):
    train(mlp(), at_step(20, lambda net: net[4].weight[0].fill_(torch.nan)), weights=True)
