"""An unusual gradient or layer output costs no other tensor its record."""

import dataclasses

import pytest
import torch
from torch import nn

from gradlog import GradLogger
from tests.support.events import assert_histogram, logged, steps
from tests.support.models import (
    assert_gradients,
    mlp,
    sgd,
)
from tests.support.options import EVERYTHING
from tests.support.scaled_updates import scaled_updates


class Unreadable(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ != "__get__":
            raise RuntimeError("sealed")
        return super().__torch_function__(function, types, args, kwargs)


ODD_GRADIENTS = {
    "meta": lambda: torch.ones(2, device="meta"),
    "bits": lambda: torch.zeros(2, dtype=torch.uint8).view(torch.bits8),
    "zero_tensor": lambda: torch._efficientzerotensor(2),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "subclass": lambda: torch.ones(2).as_subclass(Unreadable),
    "mkldnn": lambda: torch.ones(2).to_mkldnn(),
    "freed": lambda: (each := torch.ones(2), each.untyped_storage().resize_(0))[0],
}


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["default", "everything"])
@pytest.mark.parametrize("kind", ODD_GRADIENTS)
def test_one_odd_gradient_costs_only_that_tensor(tmp_path, kind, options, notices):
    net, odd = mlp(), ODD_GRADIENTS[kind]()
    logger = GradLogger(tmp_path, every=1, **options)
    with logger.attach(net, gradient=lambda each: odd if each is net[5].bias else each.grad):
        truths = scaled_updates(net, 3)
    assert steps(tmp_path) == [0, 1, 2]
    for one, truth in zip(logged(tmp_path), truths):
        assert ("5.bias" in one.skipped) != ("5.bias" in one.names())
        one.histograms.pop("gradients/5.bias", None)
        del truth["5.bias"]
        assert_gradients(one, truth)
    assert not any("a step was not logged" in each for each in notices())


def test_the_gradient_of_a_sign_costs_no_other_tensor(tmp_path):
    net = nn.ParameterDict({"mask": torch.randn(3), "gain": torch.ones(3)})
    optimizer = sgd(net)
    with GradLogger(tmp_path, **EVERYTHING).attach(net):
        (net["mask"].sgn() * net["gain"]).sum().backward()
        optimizer.step()
    (one,) = logged(tmp_path)
    assert_histogram(one.gradient("gain"), net["mask"].detach().sign())
    assert one.skipped["mask"].startswith("cannot be read")


@dataclasses.dataclass(frozen=True, slots=True)
class Output:
    hidden: object
    note: str = "not a tensor"


@dataclasses.dataclass
class Unfinished:
    hidden: object
    later: object = dataclasses.field(init=False)


@pytest.mark.parametrize(
    "wrap",
    [Output, Unfinished, lambda each: Output([Output(each)]), lambda each: {"a": (Output(each),)}],
    ids=["frozen", "field_not_set", "nested", "in_a_dict"],
)
def test_a_layer_that_returns_a_dataclass_has_its_gradient_logged(tmp_path, wrap, notices):
    class Layer(nn.Linear):
        def forward(self, inputs):
            outputs.append(super().forward(inputs))
            return wrap(outputs[-1])

    net, outputs, slope = nn.ModuleDict({"layer": Layer(4, 3)}), [], torch.arange(6.0).view(2, 3)
    optimizer = sgd(net)
    with GradLogger(tmp_path, activations=True).attach(net):
        net["layer"](torch.ones(2, 4))
        (outputs[0] * slope).sum().backward()
        optimizer.step()
    assert notices() == []
    (one,) = logged(tmp_path)
    (histogram,) = (each for tag, each in one.histograms.items() if tag.endswith("/layer"))
    assert_histogram(histogram, slope)
