# MXNet needs old NumPy and protobuf, so each framework has an environment of its own.
PYTHON ?= python3
# MXNet's pins have wheels for Python 3.10 and 3.11 only.
MXNET_PYTHON ?= $(PYTHON)
TORCH := .venv/torch/bin
MXNET := .venv/mxnet/bin
PIP := -m pip install --quiet

.PHONY: demo demo-gluon test quick quick-torch quick-mxnet lint test-torch test-mxnet benchmark gpu

demo: .venv/torch/demo
	$(TORCH)/python examples/digits.py --logdir runs/demo
	$(TORCH)/gradlog report runs/demo --brief
	$(TORCH)/gradlog compare runs/demo

demo-gluon: .venv/mxnet/test
	$(MXNET)/python examples/digits_gluon.py --logdir runs/gluon

test: lint test-mxnet test-torch

# The environments are made first, so that two installs never run at once.
quick: .venv/torch/test .venv/mxnet/test
	$(MAKE) --jobs=2 quick-torch lint quick-mxnet

quick-torch: .venv/torch/test
	OMP_NUM_THREADS=1 $(TORCH)/pytest tests -q -m "not slow"

quick-mxnet: .venv/mxnet/test
	OMP_NUM_THREADS=1 $(MXNET)/pytest tests -q -m "not slow"

lint: .venv/torch/test
	$(TORCH)/ruff check .
	$(TORCH)/ruff format --check .
	$(TORCH)/lint-imports --no-cache
	$(TORCH)/mypy

test-torch: .venv/torch/test .venv/mxnet/test .venv/deepspeed/test .venv/nvidia/test
	$(TORCH)/python tests/support/install_browsers.py
	$(TORCH)/pytest tests

test-mxnet: .venv/mxnet/test .venv/nvidia/test
	$(MXNET)/pytest tests

benchmark: .venv/torch/benchmark .venv/mxnet/test .venv/nvidia/test
	$(TORCH)/python -m benchmarks --mxnet-python $(MXNET)/python

# Uses the PyTorch that $(PYTHON) already has, and downloads nothing. A failed test fails the
# target, but only after the benchmark has run.
gpu:
	$(PYTHON) -m pytest tests/gpu; tests=$$?; $(PYTHON) -m benchmarks.gpu && exit $$tests

.venv/torch/demo: setup.cfg
	$(PYTHON) -m venv .venv/torch
	$(TORCH)/python $(PIP) torch==2.13.0 -e ".[torch,demo]"
	touch $@

.venv/torch/test: .venv/torch/demo
	$(TORCH)/python $(PIP) -e ".[torch,test,test-torch]"
	touch $@

.venv/torch/benchmark: .venv/torch/demo
	$(TORCH)/python $(PIP) -e ".[torch,benchmark]"
	touch $@

# Kept apart, since Accelerate and Transformers import DeepSpeed whenever they can.
.venv/deepspeed/test: | .venv/torch/test
	$(TORCH)/python $(PIP) --upgrade --no-deps --target .venv/deepspeed \
		deepspeed==0.20.3 einops hjson msgpack py-cpuinfo
	touch $@

# NVRTC of three CUDA versions, the disassembler and the driver's header. None needs a GPU.
.venv/nvidia/test: | .venv/mxnet/test
	$(MXNET)/python $(PIP) --upgrade --no-deps --target .venv/nvidia \
		nvidia-cuda-nvrtc-cu11==11.8.89 nvidia-cuda-nvrtc-cu12==12.8.93 nvidia-cuda-nvrtc==13.0.88 \
		nvidia-cuda-nvdisasm==13.2.86 nvidia-cuda-runtime==13.0.96
	touch $@

.venv/mxnet/test: setup.cfg
	$(MXNET_PYTHON) -m venv .venv/mxnet
	$(MXNET)/python $(PIP) -e ".[mxnet,test]"
	touch $@
