"""Runs every benchmark that needs no GPU, one after the other."""

import argparse
import subprocess
import sys

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--mxnet-python", required=True, help="the Python of the MXNet environment")
mxnet_python = parser.parse_args().mxnet_python

for name in (
    "cpu",
    "release",
    "step_cost",
    "trace",
    "checks",
    "gluon",
    "scale",
    "reading",
    "trace_reading",
    "dashboard",
    "sweep",
    "many_files",
    "histograms",
    "diagnosis",
    "trouble",
    "held_out",
    "by_symptom",
    "fine_tune_faults",
    "instructions",
):
    print(f"\n## {name}\n", flush=True)
    python = mxnet_python if name == "gluon" else sys.executable
    subprocess.run([python, "-m", f"benchmarks.{name}"], check=True)
