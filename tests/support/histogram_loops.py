"""Logs gradients as users did before gradlog, with a loop of `add_histogram`."""

import contextlib

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.tensorboard import SummaryWriter

from tests.support.trainings import Trainer

GLOB = "grads/*"
BINS = {"default bins": "tensorflow", "64 bins": 64}


class HistogramLoop:
    """Stands in for a GradLogger. It writes a run for each kind of bins, before an update."""

    def __init__(self, logdir, every=1):
        self._exits = contextlib.ExitStack()
        self._writers = {
            run: self._exits.enter_context(SummaryWriter(logdir / run)) for run in BINS
        }
        self._every, self._nets, self._steps = every, {}, {}

    def __enter__(self):
        self._exits.enter_context(register_optimizer_step_pre_hook(self._log))
        return self

    def __exit__(self, *error):
        self._exits.close()

    def attach(self, net, name=None):
        self._nets[f"{name}/" if name else ""] = net
        return self

    def losses(self, **losses):
        pass

    def _log(self, optimizer, *_):
        step = self._steps[optimizer] = self._steps.get(optimizer, -1) + 1
        if step % self._every:
            return
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for prefix, net in self._nets.items():
            for name, parameter in net.named_parameters():
                if id(parameter) in held and parameter.grad is not None:
                    self._add(f"grads/{prefix}{name}", parameter.grad.to_dense().float(), step)

    def _add(self, tag, values, step):
        for run, writer in self._writers.items():
            # add_histogram raises for NaN and inf, unless default bins have other values to count.
            with contextlib.suppress(ValueError):
                writer.add_histogram(tag, values, step, bins=BINS[run])


class TrainerWithHistograms(Trainer):
    def __call__(self, net, *args, **options):
        with HistogramLoop(self.logdir).attach(net):
            super().__call__(net, *args, **options)
