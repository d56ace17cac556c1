"""GradLogger: options, attachments and their lifecycle. Knows no framework."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from gradlog import registry
from gradlog.capture.attachment import Attachment
from gradlog.capture.events import LossesGiven
from gradlog.capture.output import Output, off_own_threads
from gradlog.capture.silence import explain_silence, warn_if_idle
from gradlog.frameworks import framework_of
from gradlog.frameworks.watcher import checked_hints
from gradlog.kernels import forced_kernel
from gradlog.notices import Notices
from gradlog.options import Options, whole_number


class GradLogger:
    """Logs the gradient that the optimizer receives: `GradLogger(writer).attach(net)`.

    Args:
        writer: A torch, tensorboardX or MXBoard `SummaryWriter`, a directory, or a URL.
        every: "auto" logs the first update, steps 0-9, every 10th to 1,000, then every 100th, and
            each jump or first NaN in the trace. N logs 0, N, 2N.
        include: Log only these parameters: a glob, several globs, or a callable on the name.
        exclude: Leave these parameters out; given as `include` is.
        bins: None for compact buckets cut from the sketch, or a number of equal-width bins.
        step: A callable that returns your own step. By default updates are counted.
        start_step: Where the count of updates starts. None takes the optimizer's own count, or 0.
        when: "update" logs after your clipping, "backward" before it.
        all_ranks: Promises that every rank attaches, which allows collectives to merge shards.
        weights: Also log histograms of the weights.
        updates: "auto" takes each tensor's update-to-weight ratio from a sample. True is exact, and
            copies the weights on logged steps. False logs none.
        outputs: Whose outputs to log: "auto" for the modules that have parameters and the items of
            lists, globs for others, or False.
        activations: Also log the gradient at the outputs of all layers (True) or some (globs).
        guard: Check each layer for NaN and inf on every step, and name the one that made them.
        trace: Keep every update's norms before clipping, its loss and its learning rates.
        tags: What TensorBoard's own tabs show: "all", or families such as ["gradients"]. None
            leaves out "grad_norm", and has the loss and the norm ("overview") of "gradlog".
        slices: Also log the norms of slices: {glob: axis} or {glob: (axis, parts)}. "auto" slices
            stacked expert weights by expert, and None nothing.
        on_finding: Called with each new warning or error, on the training thread, after an update.
        stop_on: "error" or "warning" raises `TrainingStopped` at a finding at least that severe.
        skip: Which updates to leave out: ["nonfinite"], ["spike"] or both.
        keep_batches: Save the inputs and the random state of an update that has a finding.
    """

    def __init__(self, writer: Any, **options: Any) -> None:
        self._options = Options(**options)
        forced_kernel()
        self._notices = Notices()
        self._output = Output(writer, self._notices)
        self._closed = False
        # By model name: where the counts stood when it was detached, or are to resume.
        self._counts: dict[str, dict[str, int]] = {}
        self._last_manual_step: dict[str | None, int] = {}
        self._unattached: Attachment | None = None

    def attach(
        self, net: Any, name: str | None = None, *, optimizer: Any = None, gradient: Any = None
    ) -> GradLogger:
        """Logs `net` from now on, and returns the logger.

        Args:
            net: A PyTorch module, a Gluon block or an MXNet Module.
            name: Keeps several models apart.
            optimizer: Whose steps count: an object with a `step` method, or a list of them.
            gradient: Gives the tensor that holds a parameter's gradient: a callable or a dict.
        """
        framework = framework_of(net)
        model = framework.model(net, self._options, self._notices.from_here())
        if name is not None and (not isinstance(name, str) or not name):
            raise TypeError(f"name must be a non-empty string or None; got {name!r}")
        hints = checked_hints(optimizer, gradient)
        if not self._can_write():
            return self
        warn_if_idle(model)
        model.prepare()
        with registry.lock:
            earlier = registry.present(name, self._output)
            name, inherited_counts = registry.claim(model, name, self._output)
            attachment = Attachment(model, name, self._output.background)
            if earlier is not None and earlier.name == name:
                attachment.worker.first_step.replaced_weight = earlier.worker.last_weight
            counts = self._counts.get(name or "", inherited_counts)
            if counts is not None:
                attachment.resume(**counts)
            registry.add(framework.watcher(attachment, hints), self._output)
        return self

    def log(self, net: Any, step: int | None = None) -> None:
        """Logs the present gradients of `net` now, as they are, attached or not."""
        framework = framework_of(net)
        model = framework.model(net, self._options, self._notices.from_here())
        step = None if step is None else whole_number(step, "step", 0)
        if not self._can_write() or framework.watcher.is_in_graph(self._notices):
            return
        known = filter(None, [*self._output.attachments, self._unattached])
        attachment = next((each for each in known if each.model.get() is model.get()), None)
        if attachment is None:
            warn_if_idle(model)
            attachment = self._unattached = Attachment(model, None, self._output.background)
        attachment.request(functools.partial(self._log_now, attachment, step))

    def losses(self, /, **losses: Any) -> None:
        """Names the terms of the loss, before `backward`: `logger.losses(policy=a, value=b)`.

        On logged steps it records each term's gradient norms and the cosines between them, at the
        cost of a backward pass for each. It leaves `.grad` alone. PyTorch only.
        """
        if not self._output.attachments and self._can_write():
            self._notices.warn("losses() records nothing until a model is attached.")
        for attachment in self._output.attachments[:]:
            if not attachment.is_idle and attachment.run(attachment.steps.expects_log):
                attachment.model.check_losses(losses)
                attachment.run(attachment.handle, LossesGiven(losses))

    @off_own_threads
    def flush(self) -> None:
        """Returns once every captured step is on disk."""
        self._output.flush()
        for attachment in self._output.attachments[:]:
            attachment.act_after_flush()

    @off_own_threads
    def detach(self) -> None:
        """Flushes and stops following every model. `attach` carries on from the same step."""
        for attachment in self._detach():
            attachment.act_at_end()

    def _detach(self) -> list[Attachment]:
        if self._output.background.is_inherited:
            return []
        ended = registry.remove_all(self._output)
        self._output.flush()
        self._counts = self.state_dict()["models"] | {a.name or "": a.counts() for a in ended}
        for attachment in ended:
            explain_silence(attachment)
        return ended

    @off_own_threads
    def close(self) -> None:
        """Detaches for good. A writer that was passed in stays open."""
        ended = self._detach()
        self._closed, self._unattached = True, None
        self._output.close()
        for attachment in ended:
            attachment.act_at_end()

    def state_dict(self) -> dict[str, Any]:
        """The step counts, as plain data to keep in a checkpoint."""
        models = {name: dict(counts) for name, counts in self._counts.items()}
        for name, step in self._last_manual_step.items():
            counts = models.setdefault(name or "", {"step": 0, "overflows": 0})
            counts["step"] = max(counts["step"], step + 1)
        models.update({each.name or "": each.counts() for each in self._output.attachments})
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
        for attachment in self._output.attachments:
            if (attachment.name or "") in self._counts:
                attachment.release(final=True)
                counts = self._counts[attachment.name or ""]
                attachment.request(functools.partial(attachment.resume, **counts))

    def __enter__(self) -> GradLogger:
        self._output.is_held = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _log_now(self, attachment: Attachment, step: int | None) -> None:
        if step is None:
            step = attachment.steps.own_step()
        if step is None:
            resumed = self._counts.get(attachment.name or "", {}).get("step", 0)
            after_last = self._last_manual_step.get(attachment.name, -1) + 1
            step = max(attachment.steps.in_progress(), resumed, after_last)
        self._last_manual_step[attachment.name] = step
        attachment.recorder.log_now(step)

    def _can_write(self) -> bool:
        if self._closed:
            raise ValueError("this GradLogger is closed; make a new one")
        if self._output.background.is_inherited:
            self._notices.warn(
                "this GradLogger belongs to the parent process and writes nothing here. "
                "Make a new one in this process.",
            )
            return False
        return True


def _show_options(method: Any) -> None:
    """Lets `help` and `inspect.signature` list each option in place of `**options`."""
    *own, _ = inspect.signature(method).parameters.values()
    options = inspect.signature(Options).parameters.values()
    method.__signature__ = inspect.Signature([*own, *options])


_show_options(GradLogger.__init__)
