import math
import subprocess
import sys

import torch

from benchmarks import gpu


def test_the_gpu_benchmark_runs_under_the_interpreter(pytestconfig):
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny"]
    table = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert "triton kernel" in table
    assert table.count("32 kB: met") == len(gpu.cases(tiny=True))


def test_the_gpu_benchmark_has_the_sizes_that_it_claims():
    large, *_, resnet = gpu.cases(tiny=False)
    assert sum(map(math.prod, large.shapes)) >= 10**9
    assert (len(resnet.shapes), sum(map(math.prod, resnet.shapes))) == (161, 25_557_032)


def test_the_gpu_benchmark_reports_a_missing_peer_as_absent(monkeypatch):
    for peer in ("wandb", "tensorboard"):
        monkeypatch.setitem(sys.modules, peer, None)
    rows = gpu.Bench(torch.device("cpu")).rows(gpu.cases(tiny=True)[0])
    assert [result for measure, result, _ in rows if "against" in measure] == ["absent"] * 2
