"""Hugging Face: `Trainer(..., callbacks=[GradlogCallback()])`."""

from __future__ import annotations

import inspect
from typing import Any

from transformers import TrainerCallback
from transformers.integrations import TensorBoardCallback
from transformers.trainer_callback import CallbackHandler

from gradlog.integrations.base import TrainerLogging


class GradlogCallback(TrainerLogging, TrainerCallback):
    """Logs at the step under which the Trainer reports that update's loss: the first is 1.

    It writes through the Trainer's TensorBoard writer if there is one, else into `output_dir`.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start(
            kwargs["model"],
            lambda: _tensorboard_writer() or args.output_dir,
            step=lambda: state.global_step + 1,
            all_ranks=True,
        )

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()


def _tensorboard_writer() -> Any:
    """A callback is given neither the Trainer nor the other callbacks; its caller has them."""
    for caller in inspect.stack(0):
        handler = caller.frame.f_locals.get("self")
        if isinstance(handler, CallbackHandler):
            boards = (each for each in handler.callbacks if isinstance(each, TensorBoardCallback))
            return next((board.tb_writer for board in boards), None)
    return None
