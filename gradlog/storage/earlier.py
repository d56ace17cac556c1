"""Whether a run already has steps of a model, or of others."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from gradlog.format import observations, starts
from gradlog.format.locations import local_path
from gradlog.format.record import RECORD_TAG
from gradlog.format.trace import TRACE_TAG
from gradlog.format.wire import packed_record
from gradlog.storage.event_file import EventFile
from gradlog.storage.remote import RemoteDirectory

# A logger's mark is among its first events, so only this much of the newest files is read.
MOST_FILES, MOST_BYTES = 16, 4 << 20

_TAGS = _START, *_ = starts.START_TAG.encode(), TRACE_TAG.encode(), RECORD_TAG.encode()

_IMPORTED = time.time()
_logged_here: set[tuple[str, str | None]] = set()
_places: dict[str, dict[str | None, int]] = {}


def may_have_logged(directory: str, model: str | None) -> bool:
    """It reads no file. Call it once for each attachment, as the next call counts that one."""
    is_again = (directory, model) in _logged_here
    _logged_here.add((directory, model))
    # Listing a store would take a request, and a permission that a writer need not have.
    if is_again or local_path(directory) is None:
        return True
    with contextlib.suppress(OSError):
        return any(each.stat().st_mtime < _IMPORTED for each in Path(directory).glob("*tfevents*"))
    return True


def place_among_models(directory: str, model: str | None) -> int:
    """How many of this process's models have asked about that directory before this one did."""
    places = _places.setdefault(directory, {})
    return places.setdefault(model, len(places))


def if_has_steps(
    directory: str, model: str | None, before: float, then: Callable[[], None]
) -> None:
    """Calls `then` if the model had steps there before that time. A store is not waited for."""

    def look() -> None:
        with contextlib.suppress(OSError, ValueError):
            if _has_steps(_newest_files(directory), model, before):
                then()

    if local_path(directory) is None:
        threading.Thread(target=look, name="gradlog-lookup", daemon=True).start()
    else:
        look()


def first_observations(directory: str) -> list[observations.Observed]:
    """Those near the beginning of the newest files. A store is not asked."""
    found, tags = [], (observations.OBSERVATION_TAG.encode(),)
    with contextlib.suppress(OSError, ValueError):
        for file in _newest_files(directory) if local_path(directory) else ():
            for event in file.new_events():
                if own := packed_record(event, tags):
                    found.append(observations.unpack(own.step, own.wall_time, bytes(own.content)))
                if file.offset > MOST_BYTES:
                    break
    return found


def _newest_files(directory: str) -> list[EventFile]:
    if local_path(directory) is not None:
        return list(map(EventFile, sorted(Path(directory).glob("*tfevents*"))[::-1][:MOST_FILES]))
    store = RemoteDirectory(directory)
    own = [path for path, listed in store.listing().items() if listed.run == "."]
    return list(map(store.event_file, own[::-1][:MOST_FILES]))


def _has_steps(files: list[EventFile], model: str | None, before: float) -> bool:
    """A mark alone is not enough: it is dated from `attach`, and may be another rank's."""
    has_mark = has_trained = False
    for file in files:
        for event in file.new_events():
            packed = packed_record(event, _TAGS)
            if packed is not None and packed.wall_time < before:
                if packed.tag == _START:
                    start = starts.unpack(packed.step, packed.wall_time, bytes(packed.content))
                    has_mark |= start.model == model and not start.is_manual
                has_trained |= packed.tag != _START
            if has_mark and has_trained:
                return True
            if file.offset > MOST_BYTES:
                break
    return False
