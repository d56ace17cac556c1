"""Ignite: `GradlogHandler(tb_logger).attach(trainer, model)`."""

from __future__ import annotations

from typing import Any

from ignite.engine import Engine, Events

from gradlog.integrations.base import TrainerLogging


class GradlogHandler(TrainerLogging):
    """Logs at `engine.state.iteration`. `writer` may also be Ignite's TensorboardLogger."""

    def __init__(self, writer: Any, **options: Any) -> None:
        super().__init__(getattr(writer, "writer", writer), **options)

    def attach(self, engine: Engine, model: Any) -> GradlogHandler:
        def start() -> None:
            self._start(model, lambda: None, step=lambda: engine.state.iteration)

        engine.add_event_handler(Events.STARTED, start)
        engine.add_event_handler(Events.COMPLETED | Events.TERMINATE, self._stop)
        return self
