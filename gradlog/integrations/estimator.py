"""Gluon's Estimator: `estimator.fit(..., event_handlers=[GradlogHandler(sw)])`."""

from __future__ import annotations

from typing import Any

from mxnet.gluon.contrib.estimator import BatchBegin, TrainBegin, TrainEnd

from gradlog.integrations.base import TrainerLogging


class GradlogHandler(TrainerLogging, TrainBegin, BatchBegin, TrainEnd):
    """Logs at the optimizer's count of updates, which the Estimator's checkpoints restore."""

    def __init__(self, writer: Any, **options: Any) -> None:
        super().__init__(writer, **options)

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._stop()

    def batch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        # Not at train_begin, where a CheckpointHandler may not have loaded its state yet.
        if self._logger is None:
            updates = estimator.trainer.optimizer.num_update
            self._start(estimator.net, lambda: None, start_step=updates)

    def train_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._stop()
