"""What a framework provides for one model."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple, Protocol, TypeVar

from gradlog.capture.copies import Link, Stamp
from gradlog.capture.events import UNSCALED, Keys, Scalar, Scaling
from gradlog.capture.finite import FiniteChecks
from gradlog.capture.forward import ForwardCalls
from gradlog.capture.losses import CannotSeparate, LossGradients
from gradlog.capture.norms import Norms
from gradlog.capture.plan import Listing, Plan
from gradlog.capture.reading import (
    Names,
    Number,
    Reader,
    Reading,
    Tensor,
    Tensors,
    known,
    split_skips,
)
from gradlog.capture.samples import SAMPLE_SIZE, Sampled
from gradlog.capture.setups import SetupReader
from gradlog.diagnosis.finding import Finding
from gradlog.format.record import Skip
from gradlog.format.sketch import Floats
from gradlog.kernels.dispatch import Kernels
from gradlog.kernels.future import Future
from gradlog.notices import Notices
from gradlog.options import Options

T = TypeVar("T")
Parameter = Any
Values = list[Tensor | Skip]
# Says where the gradient of each parameter lives, or why it has none.
GradientSource = Callable[[Sequence[Parameter]], Values]


class LoopError(Exception):
    """Carries, as its cause, an error of the user's own computation that a read brought out."""


class Selection(NamedTuple):
    """Some of the chosen parameters at one moment, in model order. It must not be kept."""

    names: Names
    parameters: list[Parameter]
    gradients: Values


NOTHING = Selection((), [], [])
_FLOAT = frozenset([float])
_UNSCALED = Future.of(UNSCALED)


class Role(NamedTuple):
    """What this process writes when several ranks have attached."""

    replica: bool = False  # a lower rank writes the same whole tensors
    rank: int = 0
    partial: bool = False  # other ranks write other parts of the model
    same_names: bool = False  # and they do so under the same names, to the same directory
    job: str | None = None  # a token that the ranks share

    def written_rank(self, shards: Collection[str]) -> int | None:
        """The rank that its events carry, or None if they are of the whole model."""
        return self.rank if shards or self.partial else None

    def label(self, model: str | None, name: str, is_shard: bool) -> str:
        """The name under which a tensor is written."""
        part = "/shard_rank" if is_shard else "/rank" if self.same_names else ""
        return (f"{model}/" if model else "") + name + (f"{part}{self.rank}" if part else "")


class Exchange(Protocol):
    """Carries messages from the ranks of a sharded model to the one that writes, with no wait."""

    is_writer: bool
    has_left: bool  # this rank has detached
    senders: Mapping[int, frozenset[str]]  # by rank, the tensors that it holds another part of

    def send(self, message: bytes) -> None: ...

    def receive(self) -> Iterable[tuple[int, bytes]]: ...

    def empty(self) -> None: ...


class _Kept:
    """The chosen parameters, from an update's first pass to its end or the model's."""

    parameters: list[Parameter] | None = None
    is_wanted = is_recalled = False

    def clear(self) -> None:
        self.parameters, self.is_wanted, self.is_recalled = None, False, False


class Model(ABC):
    """The user's model, held weakly."""

    kernels: Kernels
    frozen: Skip
    hidden_by: str  # the kind of region in which no layer can be seen
    # Every rank must then read at the same moments, whatever has happened to its writer.
    uses_collectives = False
    # The optimizer's gradients are not those that backward leaves, as with master weights.
    has_indirect_gradients = False
    is_sharded = False
    shard_names: frozenset[str] = frozenset()  # tensors of which this rank writes its own part
    replica_link: Link | None = None  # set by `elect` if other ranks may hold the same tensors
    is_explained = False  # a warning has said why it is not logged
    is_loss_summed = False  # backward has started from a loss for each sample
    checks_layers = False  # the values at each layer are to be reported

    def __init__(self, net: Any, options: Options, notices: Notices) -> None:
        self.options, self.notices = options, notices
        self.plan = Plan([], [], [])
        self.reader = Reader(self.kernels)
        self.forward_calls = ForwardCalls()
        kept = self._kept = _Kept()
        self._net = weakref.ref(net, lambda _: kept.clear())
        # Calls the user's code, or autograd, with no lock of gradlog's held.
        self.unlocked: Callable[..., Any] = lambda function, *args: function(*args)
        # Gives the content of a file, or None if a warning has said why there is none.
        self.pack_batch: Callable[[Sequence[Any]], bytes | None] = lambda calls: None

    def get(self) -> Any:
        """The user's object, or None once it has been freed."""
        return self._net()

    def holders(self) -> list[Any]:
        """The objects whose end may be the model's."""
        return [self.get()]

    @abstractmethod
    def named_parameters(self) -> tuple[list[str], list[Parameter]]:
        """Every name of every parameter, in model order. It touches no tensor."""

    @abstractmethod
    def layers(self) -> list[tuple[str, Any, bool]]:
        """Each part's name, the part, and whether `activations=True` covers it."""

    def output_layers(self) -> list[str]:
        """The parts whose outputs are to be logged, in model order."""
        return []

    @abstractmethod
    def trainable(self, parameters: Sequence[Parameter]) -> list[bool]: ...

    @abstractmethod
    def gradients(self, parameters: Sequence[Parameter]) -> Values:
        """The gradient source that is used unless an optimizer or the user says otherwise."""

    @abstractmethod
    def weights(self, parameters: Sequence[Parameter]) -> Values: ...

    @abstractmethod
    def negated(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Copies, to which the later weights are added to get their moves."""

    @abstractmethod
    def add_to(self, copies: Sequence[Tensor], weights: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def sampled(self, values: Values, most: int) -> Future[Sampled]:
        """Up to `most` values of each. The tensors may be overwritten as soon as it returns."""

    @abstractmethod
    def cut(self, tensor: Tensor, axis: int, parts: int) -> list[Tensor]:
        """Equal slices along an axis. Raises ValueError for a tensor that has none."""

    @abstractmethod
    def on_host(self, values: Values) -> bool: ...

    @abstractmethod
    def optimizer_exists(self) -> Future[bool]:
        """Whether anything that could step these parameters exists. It may be slow."""

    def keep_parameters(self, may_recall: bool) -> None:
        """Until `let_go`, they are listed only once. Those of a sharded model change in a pass.

        A record needs the model as it is. Other updates `may_recall` the list in a quicker way.
        """
        kept = self._kept
        if not (kept.is_wanted or self.is_sharded) and self._net() is not None:
            kept.is_wanted = True
            kept.parameters = self._recall() if may_recall else None
            kept.is_recalled = kept.parameters is not None
        elif kept.is_recalled and not may_recall:
            kept.parameters, kept.is_recalled = None, False

    def let_go(self) -> None:
        self._kept.clear()

    def refresh(self, again: bool = False) -> list[Parameter]:
        """Brings the plan up to date, and returns the chosen parameters."""
        kept = self._kept
        if (chosen := kept.parameters) is None or again:
            chosen = self._walk()
            kept.parameters = chosen if kept.is_wanted and not self.is_sharded else None
            kept.is_recalled = False
        return chosen

    def _recall(self) -> list[Parameter] | None:
        """The chosen parameters, if they can be had without walking the model."""
        return None

    def _walk(self) -> list[Parameter]:
        names, parameters = self.named_parameters()
        last_names, _, selected = self.plan.made_from
        if names != last_names or self.options.selection_may_change:
            selected = self.unlocked(list, map(self.options.selects, names))
        made_from = names, list(map(id, parameters)), selected
        if made_from != self.plan.made_from:
            self.plan = Plan(*made_from)
            self.plan_changed(parameters)
        return list(compress(parameters, self.plan.is_chosen))

    def listing(self) -> Listing:
        trainable = self.trainable(self.refresh())
        return self.plan.listing(trainable, self.frozen)

    def select(
        self, names: Names, parameters: list[Parameter], source: GradientSource
    ) -> Selection:
        """What an optimizer applies: frozen parameters too, if they have a gradient."""
        gradients = source(parameters)
        if type(gradients) is Tensors or all(trainable := self.trainable(parameters)):
            return Selection(names, parameters, gradients)
        kept = [flag or type(each) is not Skip for flag, each in zip(trainable, gradients)]
        return Selection(
            tuple(compress(names, kept)),
            list(compress(parameters, kept)),
            list(compress(gradients, kept)),
        )

    def select_all(self) -> Selection:
        parameters = self.refresh()
        return self.select(self.plan.chosen, parameters, self.gradients)

    def select_among(self, keys: frozenset[str], source: GradientSource | None = None) -> Selection:
        """The chosen parameters that one optimizer holds."""
        parameters = self.refresh()
        own = {name: each for name, each in zip(self.plan.chosen, parameters) if name in keys}
        return self.select(tuple(own), list(own.values()), source or self.gradients)

    def select_trainable(self) -> Selection:
        parameters = self.refresh()
        trainable = self.trainable(parameters)
        parameters = list(compress(parameters, trainable))
        names = tuple(compress(self.plan.chosen, trainable))
        return Selection(names, parameters, self.gradients(parameters))

    def sketch(
        self, kind: str, selection: Selection, values: Values, is_binned: bool = True
    ) -> Reading:
        """`values` has a tensor, or the reason for none, for each parameter of `selection`."""
        bins = self.options.bins if is_binned else None
        return self.reader.sketch(kind, selection.names, values, bins)

    def hold(self, kind: str, selection: Selection, values: Values) -> Reading | None:
        """A sketch that stays on its device until it is asked for. None if there is no device."""
        return self.reader.hold(kind, selection.names, values, self.options.bins)

    def sample(self, values: Values) -> Future[Floats]:
        """The rows of a `Sample`."""
        return self.sampled(values, SAMPLE_SIZE).then(Sampled.rows)

    def norms(self, values: Values) -> Future[Floats]:
        """Of this rank's part of each tensor among `values`."""
        return self.tensor_norms(split_skips(values)[1])

    def tensor_norms(self, tensors: Sequence[Tensor]) -> Future[Floats]:
        return self.kernels.norms(tensors)

    def named_norms(self, names: Names, values: Values) -> Norms:
        skips, tensors = split_skips(values)
        if skips:
            names = tuple(name for place, name in enumerate(names) if place not in skips)
        return Norms.of_read(names, self.tensor_norms(tensors))

    def gradient_norms(self, selection: Selection) -> Norms:
        return self.named_norms(selection.names, selection.gradients)

    def known_finite(self, selection: Selection, norms: Norms | None) -> bool:
        """True if no gradient holds NaN or inf; False if one does, or if telling takes a wait."""
        return norms is not None and norms.known_finite()

    def weights_mark(self) -> Future[Floats]:
        """Numbers that change when a trainable weight does."""
        parameters = self.refresh()
        return self.norms(self.weights(list(compress(parameters, self.trainable(parameters)))))

    def numbers(self, scalars: Sequence[Scalar], make: Callable[[Sequence[float]], T]) -> Future[T]:
        """What `make` makes of their values. Those on a device travel in one copy."""
        if _FLOAT.issuperset(map(type, scalars)):
            return Future.of(make(scalars))
        on_device = [each for each in scalars if type(each) is not float]
        given = [each if type(each) is float else None for each in scalars]

        def made(arrived: Floats) -> T:
            values = iter(arrived.tolist())
            return make([next(values) if each is None else each for each in given])

        return self.kernels.values(on_device).then(made)

    def number(self, scalar: Scalar) -> Number:
        if isinstance(scalar, float):
            return known(scalar)
        return self.numbers([scalar], lambda values: values[0]).result

    def scaling(self, scaling: Scaling) -> Future[Scaling]:
        """With floats in place of tensors."""
        if scaling is UNSCALED:
            return _UNSCALED
        if scaling.overflow is None:
            return self.numbers(scaling[:2], lambda values: Scaling(*values, overflow=None))  # type: ignore[misc]
        return self.numbers(scaling, Scaling._make)

    # What follows has a default that suits a framework with nothing more to tell.

    def prepare(self) -> None:  # noqa: B027
        """Does, before training, what would make the first update wait for a device."""

    def plan_changed(self, parameters: list[Parameter]) -> None:  # noqa: B027
        """Gets every parameter, chosen or not."""

    def setup_reader(self) -> SetupReader:
        return SetupReader(self)

    def are_weights(self, parameters: Sequence[Parameter]) -> list[bool]:
        """False for what a forward pass writes, such as running statistics in MXNet."""
        return [True] * len(parameters)

    def takes_wait(self, parameter: Parameter) -> bool:
        """Whether a read of it costs the training thread a wait, as on MPS."""
        return False

    def finite_checks(self) -> FiniteChecks:
        return FiniteChecks(self.norms)

    def carried_gradients(self, parameters: Sequence[Parameter]) -> Values:
        """The gradients that a backward pass would now add to."""
        return self.gradients(parameters)

    def check_losses(self, losses: Mapping[str, Any]) -> None:  # noqa: B027
        """Raises if the user has passed something that is no loss."""

    def loss_gradients(self, losses: Mapping[str, Any], loss_scale: Scalar | None) -> LossGradients:
        """`loss_scale` is None until the loop has shown whether it has one."""
        raise CannotSeparate("it needs PyTorch")

    def norms_within(self, selection: Selection, limit: float) -> Norms | None:
        """The norms of the gradients once each value is limited to this size."""
        return None

    def note_update(self, keys: Keys, ids: list[int], weights: Sequence[Any]) -> None:  # noqa: B027
        """An optimizer has just updated these weights."""

    def written_since_update(self, chosen: Sequence[Parameter]) -> Callable[[], frozenset[str]]:
        """Gives the weights that something other than an optimizer is known to have changed."""
        return frozenset

    def has_gradients(self) -> bool:
        return False

    def why_unseen(self, layer: str) -> str:
        return "it did not run, or no gradient reached its output"

    def note_error(self) -> None:  # noqa: B027
        """An error has cost this rank a read, which other ranks may be waiting for."""

    def has_other_ranks(self) -> bool:
        return False

    def rank_count(self) -> int:
        return 1

    def shard_exchange(self) -> Exchange | None:
        """None unless the norms of this rank's shards are to be added to the other ranks'."""
        return None

    def stamp(self) -> Stamp | None:
        """Asked once for each update. None if no other rank can hold the same tensors."""
        return None

    def share_findings(self, own: list[Finding]) -> list[Finding]:
        """Asked once after each update. Every rank gets each finding after the same one."""
        return own

    def from_each_rank(self, own: Any) -> list[Any]:
        """Plain data. Every rank asks after the same update, and waits a little for the others."""
        return [own]

    def elect(self, gradients: Reading) -> Role:
        """Decides what this rank writes."""
        return Role()
