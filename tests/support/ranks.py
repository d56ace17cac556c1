"""Starts real processes in one gloo group on loopback: `python -m MODULE RANK SIZE DIRECTORY`."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.processes import ROOT


def launch(module, size, directory, timeout=600):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    logs = [directory / f"rank{rank}.txt" for rank in range(size)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", module, str(rank), str(size), str(directory)]
            with log.open("w") as output:
                processes.append(
                    subprocess.Popen(
                        command, cwd=ROOT, env=environment, stdout=output, stderr=output
                    )
                )
        codes = [process.wait(timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(codes), "\n".join(log.read_text()[-3000:] for log in logs)


def join():
    """Called by each process. Returns its rank, the group's size and the directory."""
    rank, size, directory = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(directory / "store"), size),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=120),
    )
    return rank, size, directory


class Collectives:
    """Lists the collectives of a block, as (name, elements), from the profiler."""

    def __enter__(self):
        self._profile = torch.profiler.profile(record_shapes=True).__enter__()
        return self

    def __exit__(self, *exception):
        self._profile.__exit__(*exception)
        self.calls = [
            (event.name, sum(torch.Size(shape).numel() for shape in event.input_shapes))
            for event in self._profile.events()
            if event.name.startswith("gloo:")
        ]
