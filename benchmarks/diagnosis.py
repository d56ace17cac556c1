"""Counts the planted faults that are found and the healthy runs that raise an alarm."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.measure import print_table
from tests.support.judging import alarms, findings_of, is_found
from tests.support.trainings import FAULTS, HEALTHY


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    seeds = parser.parse_args().seeds

    runs: Counter[str] = Counter()
    right: Counter[tuple[str, str]] = Counter()
    misses = []
    for name in [*FAULTS, *HEALTHY]:
        fault = FAULTS.get(name)
        row = f"`{fault.kind}` found" if fault else "healthy, with no warning"
        for seed in seeds:
            with tempfile.TemporaryDirectory() as directory:
                both = findings_of(fault.case if fault else HEALTHY[name], Path(directory), seed)
            runs[row] += 1
            for schedule, findings in zip(("dense", "sparse"), both):
                if is_found(fault, findings) if fault else not alarms(findings):
                    right[row, schedule] += 1
                else:
                    got = [(one.kind, one.severity, one.name, one.step) for one in findings]
                    misses.append(f"- {name}, seed {seed}, {schedule} log: {got}")

    rows = (
        [row, *map(str, (count, right[row, "dense"], right[row, "sparse"]))]
        for row, count in runs.items()
    )
    print_table(["Runs", "Target", "`every=1`", "Default schedule"], rows)
    print("\n".join(misses))


if __name__ == "__main__":
    main()
