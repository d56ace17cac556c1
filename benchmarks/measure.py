"""Timing, memory and tables for the benchmarks."""

import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """After one call that is not counted."""
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def memory_megabytes(field: str = "VmRSS") -> float:
    """From Linux's /proc. VmRSS is the resident memory, and VmHWM its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def peak_growth_megabytes(work: Callable[[], object]) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory_megabytes()
    work()
    return memory_megabytes("VmHWM") - before


def bytes_in(directory: str) -> int:
    return sum(path.stat().st_size for path in Path(directory).iterdir())


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if seconds > 0.1 else 1 if seconds > 0.005 else 2}f} ms"


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


def print_table(header: list[str], rows: Iterable[Iterable[str]]) -> None:
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for row in rows:
        print("|", " | ".join(row), "|", flush=True)
    print()
