"""The models of the benchmarks, each with a real batch."""

from collections.abc import Callable

import torch

from benchmarks.torch_steps import holding

TEXT = (
    "A gradient says which way the loss goes up, and training steps the other way. When it "
    "vanishes, the early layers stop learning; when it explodes, one batch can undo a week. "
)
Training = tuple[torch.nn.Module, Callable[[], torch.Tensor]]


def distilgpt2_training(batch: int = 1) -> Training:
    import transformers

    name = "distilbert/distilgpt2"
    net = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT * 8, return_tensors="pt")
    tokens = tokens.input_ids[:, :256].expand(batch, -1)
    return net, lambda: net(tokens, labels=tokens).loss


def resnet50_training(batch: int = 2) -> Training:
    import transformers
    from sklearn.datasets import load_sample_images

    net = transformers.AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50"
    ).train()
    photos = torch.stack([torch.tensor(each) for each in load_sample_images().images])
    pixels = torch.nn.functional.interpolate(photos.permute(0, 3, 1, 2) / 127.5 - 1, 224)
    pixels, labels = pixels.repeat(batch // 2, 1, 1, 1), torch.tensor([663, 985] * (batch // 2))
    return net, lambda: net(pixels, labels=labels).loss


def with_gradients(training: Training) -> torch.nn.Module:
    net, loss = training
    loss().backward()
    return net


def distilgpt2() -> torch.nn.Module:
    return with_gradients(distilgpt2_training())


def resnet50() -> torch.nn.Module:
    return with_gradients(resnet50_training())


def small_tensors(count: int, values: int = 1000) -> torch.nn.Module:
    return holding([torch.randn(values) for _ in range(count)])
