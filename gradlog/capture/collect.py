"""Starts the reads that the options ask for, after backward and before an update."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from gradlog.capture import guard
from gradlog.capture.draft import Draft
from gradlog.capture.overflows import Overflows
from gradlog.capture.readings import merged_by_name, only, read_with_numbers, unscaled
from gradlog.capture.selection import Listing
from gradlog.capture.source import UNSCALED, Parameter, Reading, Scaling, Source
from gradlog.format.record import GRADIENT, WEIGHT
from gradlog.options import Options


@dataclass
class Held:
    """What the backward passes since the last update have left."""

    step: int = 0
    unused: set[int] = field(default_factory=set)  # parameters not updated since
    gradients: Reading | None = None
    suspicion: guard.Suspicion | None = None
    activations: list[Reading] = field(default_factory=list)
    arriving: list[Reading] = field(default_factory=list)  # from the pass that is running
    is_spent: bool = False

    def usable_for(self, parameters: Mapping[int, Parameter], during_backward: bool) -> Held:
        """What backward left counts only if it came after these parameters' last update."""
        if during_backward:
            return Held(activations=self.arriving)
        return self if self.unused.issuperset(parameters) else Held()

    def spend(self, keys: frozenset[int]) -> None:
        self.is_spent, self.arriving = True, []
        if self.unused:
            self.unused -= keys


class Collector:
    def __init__(self, source: Source, options: Options) -> None:
        self.overflows = Overflows()
        self._source, self._options = source, options

    def after_backward(
        self, held: Held, listing: Listing, parameters: Mapping[int, Parameter], wanted: bool
    ) -> None:
        """Runs the guard, and reads the gradients if they are `wanted`."""
        source, options = self._source, self._options
        held.unused, held.gradients = set(parameters), None
        held.activations = ([] if held.is_spent else held.activations) + held.arriving
        held.arriving, held.is_spent = [], False
        if options.guard:
            held.suspicion = guard.inspect(source, listing, parameters)
        if wanted:
            items = listing.items(GRADIENT, parameters, source.gradient)
            held.gradients = source.read(items, options.bins)

    def add_update(
        self,
        draft: Draft,
        parameters: Mapping[int, Parameter],
        scaling: Scaling,
        held: Held,
        when: str,
    ) -> None:
        source, options, listing = self._source, self._options, draft.listing
        names = {listing.chosen[key] for key in parameters}
        early = held.gradients if when == "backward" else None
        items = []
        if draft.scheduled and early is None:
            items += listing.items(GRADIENT, parameters, source.gradient)
        if draft.scheduled and (options.weights or options.updates):
            items += listing.items(WEIGHT, parameters, source.weight)
        numbers = [*scaling, self.overflows.on_device]
        reading, (draft.loss_scale, divisor, draft.overflow, on_device) = read_with_numbers(
            source, items, numbers, options.bins
        )
        on_host = self.overflows.on_host
        draft.overflows = lambda: on_host + on_device()

        if options.guard:
            if held.suspicion is not None:
                draft.checks.append(held.suspicion.check(names, draft.loss_scale))
            edited = source.edited_since_backward(parameters) if held.unused else []
            late = None if edited is None else guard.inspect(source, listing, parameters, edited)
            if late is not None:
                draft.checks.append(late.check(names, divisor))
        if not draft.scheduled:
            return
        draft.readings.append(unscaled(reading, divisor))
        if early is not None:
            draft.when = "backward"
            draft.readings.append(unscaled(only(early, names), draft.loss_scale))
        if held.activations:
            layers = unscaled(merged_by_name(held.activations), draft.loss_scale)
            # A GAN's critic also sees the generator's pass. Its own update's reading comes first.
            draft.readings.insert(0, only(layers, {name.rpartition(".")[0] for name in names}))
            draft.readings.append(layers)
        if options.updates:
            draft.copy_weights(source, parameters)

    def add_cycle(
        self, draft: Draft, parameters: Mapping[int, Parameter], scaling: Scaling, held: Held
    ) -> None:
        """The gradients of a loop with no optimizer, as backward has just left them."""
        self.add_update(draft, parameters, scaling, held, "backward")
        reading = held.gradients or (held.suspicion and held.suspicion.reading)
        if scaling is not UNSCALED and reading:  # the scaler steps copies, and tells us nothing
            draft.overflow = lambda: len(guard.nonfinite_names(reading(), GRADIENT))

    def add_present(self, draft: Draft, parameters: Mapping[int, Parameter]) -> None:
        """The gradients as they are, for `GradLogger.log`."""
        items = draft.listing.items(GRADIENT, parameters, self._source.gradient)
        if self._options.weights:
            items += draft.listing.items(WEIGHT, parameters, self._source.weight)
        draft.when = "manual"
        draft.readings.append(self._source.read(items, self._options.bins))
