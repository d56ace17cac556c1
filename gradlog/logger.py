"""GradLogger: options, attachments and their lifecycle. Knows no framework."""

from __future__ import annotations

import gc
import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any

from gradlog.capture.attachment import Attachment
from gradlog.capture.selection import warn_if_idle
from gradlog.capture.source import Source
from gradlog.frameworks import source_for
from gradlog.kernels import forced_kernel
from gradlog.notices import Notices
from gradlog.options import Options, Patterns, whole_number
from gradlog.writers.delivery import Delivery

# Keeps attachments alive for callers who keep no reference. By directory and name.
_attached: dict[tuple[str, str | None], Attachment] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_attached.clear)


class GradLogger:
    """Logs the gradient that the optimizer receives: `GradLogger(writer).attach(net)`.

    Args:
        writer: A torch, tensorboardX or MXBoard `SummaryWriter`, or a directory.
        every: "auto" logs steps 0-9, every 10th to 1,000, then every 100th. N logs 0, N, 2N.
        include: Log only these parameters: a glob, several globs, or a callable on the name.
        exclude: Leave these parameters out; given as `include` is.
        bins: None for compact buckets cut from the sketch, or a number of equal-width bins.
        step: A callable that returns your own step. By default updates are counted.
        start_step: Where the count of updates starts.
        when: "update" logs after your clipping, "backward" before it.
        all_ranks: Promises that every rank attaches, which allows collectives to merge shards.
        weights: Also log histograms of the weights.
        updates: Also log each tensor's update-to-weight ratio. Copies the weights on logged steps.
        activations: Also log the gradient at the outputs of all layers (True) or some (globs).
        guard: Check every step for NaN and inf, before clipping, and record where they began.
    """

    def __init__(
        self,
        writer: Any,
        *,
        every: int | str = "auto",
        include: Patterns | None = None,
        exclude: Patterns | None = None,
        bins: int | None = None,
        step: Callable[[], int] | None = None,
        start_step: int = 0,
        when: str = "update",
        all_ranks: bool = False,
        weights: bool = False,
        updates: bool = False,
        activations: bool | Patterns = False,
        guard: bool = False,
    ) -> None:
        self._options = Options(
            every=every,
            include=include,
            exclude=exclude,
            bins=bins,
            step=step,
            start_step=start_step,
            when=when,
            all_ranks=all_ranks,
            weights=weights,
            updates=updates,
            activations=activations,
            guard=guard,
        )
        forced_kernel()
        self._notices = Notices()
        self._delivery = Delivery(writer, self._notices)
        self._closed = False
        # By model name: where the counts stood when it was detached, or are to resume.
        self._counts: dict[str, dict[str, int]] = {}
        self._last_manual_step: dict[str | None, int] = {}
        self._unattached: Attachment | None = None

    def attach(self, net: Any, name: str | None = None) -> GradLogger:
        """Logs `net` from now on. `name` keeps several models apart. Returns the logger."""
        source = source_for(net)
        if name is not None and (not isinstance(name, str) or not name):
            raise TypeError(f"name must be a non-empty string or None; got {name!r}")
        self._check_open()
        if self._delivery.is_inherited:
            return self._warn_inherited()
        for earlier in list(_attached.values()):
            model = earlier.source.model()
            if model is None or (model is source.model() and earlier.delivery.sink.is_closed()):
                _end(earlier)
        name, inherited_counts = self._claim(source, name)
        attachment = self._new_attachment(source, name)
        counts = self._counts.get(name or "", inherited_counts)
        if counts is not None:
            attachment.resume(**counts)
        _attached[self._delivery.sink.directory, name] = attachment
        self._delivery.holders.append(attachment)
        source.listen(attachment)
        return self

    def log(self, net: Any, step: int | None = None) -> None:
        """Logs the present gradients of `net` now, as they are, attached or not."""
        source = source_for(net)
        step = None if step is None else whole_number(step, "step", 0)
        self._check_open()
        if self._delivery.is_inherited:
            self._warn_inherited()
            return
        known = filter(None, [*self._attachments(), self._unattached])
        attachment = next((each for each in known if each.source.model() is source.model()), None)
        if attachment is None:
            attachment = self._unattached = self._new_attachment(source, None)
        with attachment.lock:
            try:
                if step is None:
                    step = self._manual_step(attachment)
                self._last_manual_step[attachment.name] = step
                attachment.log_now(step)
            except Exception as error:
                attachment.abandon_step(error)

    def flush(self) -> None:
        """Returns once every captured step is on disk."""
        self._delivery.flush()

    def detach(self) -> None:
        """Flushes and stops following every model. `attach` carries on from the same step."""
        if self._delivery.is_inherited:
            return
        self._delivery.flush(final=True)
        self._counts = self.state_dict()["models"]
        for attachment in self._attachments():
            attachment.explain_silence()
            _end(attachment)

    def close(self) -> None:
        """Detaches for good. A writer that was passed in stays open."""
        self.detach()
        self._closed = True

    def state_dict(self) -> dict[str, Any]:
        """The step counts, as plain data to keep in a checkpoint."""
        models = {name: dict(counts) for name, counts in self._counts.items()}
        for name, step in self._last_manual_step.items():
            counts = models.setdefault(name or "", {"step": 0, "overflows": 0})
            counts["step"] = max(counts["step"], step + 1)
        models.update({each.name or "": each.counts() for each in self._attachments()})
        return {"models": models}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues the step counts of `state_dict`, before or after `attach`."""
        try:
            self._counts = {
                name: {key: int(counts[key]) for key in ("step", "overflows")}
                for name, counts in state["models"].items()
            }
        except (KeyError, TypeError, AttributeError, ValueError):
            raise ValueError(
                f"state must come from GradLogger.state_dict(); got {state!r:.200}"
            ) from None
        self._last_manual_step.clear()
        for attachment in self._attachments():
            if (attachment.name or "") in self._counts:
                attachment.release(True)
                attachment.resume(**self._counts[attachment.name or ""])

    def __enter__(self) -> GradLogger:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _attachments(self) -> list[Attachment]:
        return [each for each in _attached.values() if each.delivery is self._delivery]

    def _new_attachment(self, source: Source, name: str | None) -> Attachment:
        source.prepare(self._options.all_ranks, self._notices.warn)
        warn_if_idle(source, self._options, self._notices)
        return Attachment(source, name, self._options, self._delivery, self._notices)

    def _claim(self, source: Source, name: str | None) -> tuple[str | None, dict[str, int] | None]:
        """Frees `name` or finds another. Also returns the counts, if the model had the name."""
        directory = self._delivery.sink.directory
        earlier = _attached.get((directory, name))
        if earlier is None:
            return name, None
        model = source.model()
        if earlier.source.model() is model:
            _end(earlier)
            return name, None if self._options.start_step else earlier.counts()
        gc.collect()  # a rerun notebook cell leaves its last model behind in a cycle
        if earlier.source.model() is None:
            _end(earlier)
            return name, None
        names = [[name for name, _ in each.parameters()] for each in (source, earlier.source)]
        if earlier.delivery is not self._delivery and names[0] == names[1]:
            _end(earlier)
            self._notices.warn(
                "replaced",
                f"this {type(model).__name__} replaces the one attached earlier to {directory!r}. "
                "To log both, pass name= to attach.",
            )
            return name, None
        stem = name or type(model).__name__
        candidates = (f"{stem}_{number}" for number in itertools.count(2))
        free = next(each for each in candidates if (directory, each) not in _attached)
        self._notices.warn(
            f"renamed {free}",
            f"another model is attached to {directory!r} under the same name, so this one is "
            f"logged as {free!r}. To choose, pass name= to attach.",
        )
        return free, None

    def _manual_step(self, attachment: Attachment) -> int:
        if self._options.step is not None:
            return attachment.steps.peek()
        resumed = self._counts.get(attachment.name or "", {}).get("step", 0)
        after_last = self._last_manual_step.get(attachment.name, -1) + 1
        return max(attachment.step_in_progress(), resumed, after_last)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this GradLogger is closed; make a new one")

    def _warn_inherited(self) -> GradLogger:
        self._notices.warn(
            "forked",
            "this GradLogger belongs to the parent process and writes nothing here. "
            "Make a new one in this process.",
        )
        return self


def _end(attachment: Attachment) -> None:
    attachment.source.stop()
    attachment.release(True)
    attachment.delivery.drain()
    attachment.delivery.holders.remove(attachment)
    del _attached[attachment.delivery.sink.directory, attachment.name]
