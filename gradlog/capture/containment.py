"""Keeps gradlog's errors out of the training loop."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def contained(method: Method) -> Method:
    """For methods that a training loop calls: an error becomes one warning and a None.

    The object has an `attachment`, whose lock also keeps out a flush from another thread.
    """

    @functools.wraps(method)
    def guarded(self: Any, *args: Any) -> Any:
        attachment = self.attachment
        with attachment.lock:
            try:
                return method(self, *args)
            except Exception as error:
                attachment.abandon_step(error)
                return None

    return cast(Method, guarded)
