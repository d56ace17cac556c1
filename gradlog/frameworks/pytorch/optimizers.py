"""Works out which of a model's parameters an optimizer trains, and through which tensors."""

from __future__ import annotations

import enum
import weakref
from collections import deque
from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import Tensor

from gradlog.capture.model import GradientSource, Selection
from gradlog.capture.plan import Plan
from gradlog.frameworks.pytorch import search, sources
from gradlog.frameworks.pytorch.model import TorchModel
from gradlog.frameworks.watcher import Hints
from gradlog.loop.events import Keys

_PASSES_REMEMBERED = 8


class Relation(enum.Enum):
    OWN = "it holds the model's parameters, or copies of them"
    FOREIGN = "it trains something else"
    # Its gradients are compared with the model's, to see whether the model's can stand for them.
    UNCLEAR = "it holds tensors that backward does not reach and that match no parameter"
    IGNORED = "it was unclear, and its gradients are not the model's"


class Membership:
    """One optimizer's part in the model. It refers to no tensor."""

    def __init__(self) -> None:
        self.relation = Relation.FOREIGN
        self.keys: Keys = frozenset()
        self.names: tuple[str, ...] = ()  # the chosen among the keys, in model order
        self.places: list[int] | None = None  # of each name's tensor in the optimizer, if known
        self.copies: dict[int, str] = {}  # by id, the tensors that stand for a parameter
        self.outline: tuple[int, ...] | None = None  # a cheap sign that the optimizer has changed
        self.ids: list[int] = []
        self.plan: Plan | None = None
        self.updates_seen = -1
        self.steps_alone = self.steps_handed_on = 0  # without and with an inner optimizer's step


class Optimizers:
    def __init__(self, model: TorchModel, hints: Hints) -> None:
        self.updates = 0  # of this model
        self.saw_foreign = False
        # The leaves of the latest backward passes, kept while the kind of loop is unknown.
        self.leaves: deque[set[int]] = deque(maxlen=_PASSES_REMEMBERED)
        self._model, self._hints = model, hints
        self._known: dict[int, tuple[Callable[[], Any], Membership]] = {}

    def membership(self, optimizer: Any, may_hold_copies: bool, is_nested: bool) -> Membership:
        """Cheap for an optimizer that has been seen before."""
        reference, membership = self._known.get(id(optimizer), (None, None))
        if reference is None or membership is None or reference() is not optimizer:
            membership = self._remember(optimizer)
        groups = getattr(optimizer, "param_groups", None)
        last = groups[-1]["params"] if groups else ()
        outline = len(groups or ()), len(last), id(last[-1]) if last else 0
        # While the model gets no update, its parameters may have been swapped for this one's.
        is_stale = not membership.keys and membership.updates_seen == self.updates
        if membership.relation is not Relation.IGNORED and (
            outline != membership.outline or is_stale
        ):
            tensors = search.parameters_of(optimizer)
            if not all(map(self._model.plan.name_of.__contains__, map(id, tensors))):
                self._model.refresh()
            if outline != membership.outline or membership.plan is not self._model.plan:
                membership.outline = outline
                self._assign(membership, optimizer, tensors)
                if may_hold_copies or self._hints.names(optimizer):
                    self._find_copies(membership, optimizer, tensors, is_nested)
                self.saw_foreign |= not membership.keys
        membership.updates_seen = self.updates
        return membership

    def select(self, optimizer: Any, membership: Membership) -> Selection:
        """The optimizer's tensors as they are now. The plan must be up to date."""
        model, tensors = self._model, search.parameters_of(optimizer)
        if membership.plan is not model.plan or membership.ids != list(map(id, tensors)):
            self._assign(membership, optimizer, tensors)
        if membership.places is None or (self._hints.gradients and membership.copies):
            chosen, position = model.refresh(), model.plan.position
            names = tuple(name for name in membership.names if name in position)
            return model.select(names, [chosen[position[name]] for name in names], model.gradients)
        own = list(map(tensors.__getitem__, membership.places))
        return model.select(membership.names, own, self._source(optimizer, own))

    def ignore(self, optimizer: Any) -> None:
        membership = self._known[id(optimizer)][1]
        membership.relation, membership.keys = Relation.IGNORED, frozenset()

    def _source(self, optimizer: Any, tensors: list[Tensor]) -> GradientSource:
        if self._hints.gradients is not None:
            return self._hints.gradients
        # PyTorch's own optimizers read `.grad` alone.
        is_stock = type(optimizer).__module__.startswith("torch.optim")
        if is_stock or not sources.has_main_grad(tensors):
            return sources.dot_grad
        self._model.has_indirect_gradients = True
        if any(
            p.grad is not None and p.grad is not getattr(p, "main_grad", p.grad) for p in tensors
        ):
            self._model.notices.warn(
                "gradient",
                "the parameters have both .grad and .main_grad, and main_grad is logged. To say "
                "which of them the optimizer uses, pass gradient= to attach.",
            )
        return sources.main_grad_or_dot_grad

    def _assign(self, membership: Membership, optimizer: Any, tensors: list[Tensor]) -> None:
        plan, copies = self._model.plan, membership.copies
        membership.plan, membership.ids = plan, list(map(id, tensors))
        places = {
            name: place
            for place, key in enumerate(membership.ids)
            if (name := plan.name_of.get(key) or copies.get(key)) is not None
        }
        if places:
            chosen = filter(plan.position.__contains__, places)
            membership.names = tuple(sorted(chosen, key=plan.position.__getitem__))
            membership.places = [places[name] for name in membership.names]
            membership.relation, membership.keys = Relation.OWN, frozenset(places)
        elif self._hints.names(optimizer) or (
            self._hints.gradients and membership.relation is Relation.UNCLEAR
        ):
            membership.names, membership.places, membership.keys = plan.chosen, None, plan.keys
        else:
            membership.names, membership.places, membership.keys = (), [], frozenset()

    def _find_copies(
        self, membership: Membership, optimizer: Any, tensors: list[Tensor], is_nested: bool
    ) -> None:
        """Master weights are no leaves of any graph, and no other optimizer holds their weights."""
        model = self._model
        others = {id(each): each for each in tensors if id(each) not in model.plan.name_of}
        is_named = self._hints.names(optimizer)
        if not others or not (is_named or all(each.isdisjoint(others) for each in self.leaves)):
            return
        parameters = model.refresh()
        # A wrapper may hold the weights itself, and hand their gradients on to an inner optimizer.
        holders = [] if is_nested or is_named else search.optimizers()
        held = set(map(id, chain(tensors, *map(search.parameters_of, holders))))
        free = {n: p for n, p in zip(model.plan.chosen, parameters) if id(p) not in held}
        matched = sources.match_copies(free, others)
        membership.copies = {key: name for name, key in matched.items()}
        # A tensor that matches by chance, such as a bias of zeros, does not make a master copy.
        if len(matched) < min(len(others), sum(each.requires_grad for each in free.values())):
            membership.copies = {}
        model.has_indirect_gradients |= bool(membership.copies)
        if not membership.copies and len(others) == len(tensors) and len(free) == len(parameters):
            membership.relation = Relation.UNCLEAR
        self._assign(membership, optimizer, tensors)

    def _remember(self, optimizer: Any) -> Membership:
        known, key, membership = self._known, id(optimizer), Membership()
        try:
            known[key] = weakref.ref(optimizer, lambda _: known.pop(key, None)), membership
        except TypeError:  # such as a SimpleNamespace, which the user has named and we hold anyway
            known[key] = lambda: optimizer, membership
        return membership
