# MXNet needs old NumPy and protobuf, so each framework has an environment of its own.
PYTHON ?= python3
# MXNet's pins have wheels for Python 3.10 and 3.11 only.
MXNET_PYTHON ?= $(PYTHON)
TORCH := .venv/torch/bin
MXNET := .venv/mxnet/bin
PIP := -m pip install --quiet --no-compile
# Each job's output is shown in one piece, when it ends.
SIDE_BY_SIDE := --jobs=3 --output-sync=target --no-print-directory
WORKERS ?= 2

# Most installed modules are never imported, so each is compiled at its first import. The .pth file
# keeps the result even where PYTHONDONTWRITEBYTECODE is set.
define make_environment
	$(1) -m venv $(@D)
	cd $(@D)/lib/python*/site-packages && \
		echo "import sys; sys.dont_write_bytecode = False" > keep_bytecode.pth
endef

.PHONY: demo demo-gluon test quick quick-torch quick-mxnet lint test-torch test-mxnet test-card \
	browsers benchmark gpu

demo: .venv/torch/demo
	$(TORCH)/python examples/digits.py --logdir runs/demo
	$(TORCH)/gradlog report runs/demo --brief
	$(TORCH)/gradlog compare runs/demo
	$(TORCH)/gradlog diff runs/demo/healthy runs/demo/spike; test $$? = 1
	$(TORCH)/gradlog run --skip nonfinite --keep-batches examples/plain.py

demo-gluon: .venv/mxnet/test
	$(MXNET)/python examples/digits_gluon.py --logdir runs/gluon

# Jobs that need one core each. They overlap with each other and with the installs.
JOBS := test-mxnet test-card lint
TORCH_NEEDS := .venv/torch/test .venv/mxnet/test .venv/deepspeed/test .venv/nvidia/test browsers

test:
	$(MAKE) $(SIDE_BY_SIDE) $(JOBS) $(TORCH_NEEDS)
	$(MAKE) --no-print-directory test-torch

quick:
	$(MAKE) $(SIDE_BY_SIDE) quick-torch quick-mxnet lint

quick-torch: .venv/torch/test
	$(TORCH)/pytest tests -q --no-repeats -m "not slow"

quick-mxnet: .venv/mxnet/test
	$(MXNET)/pytest tests -q -m "not slow"

lint: .venv/torch/test .venv/biome/test
	$(TORCH)/ruff check .
	$(TORCH)/ruff format --check .
	$(TORCH)/lint-imports --no-cache
	$(TORCH)/mypy
	.venv/biome/node_modules/.bin/biome lint --error-on-warnings gradlog

# A file stays with one worker, so that its tests share their fixtures.
test-torch: $(TORCH_NEEDS)
	$(TORCH)/pytest tests --no-repeats -n $(WORKERS) --dist=loadfile --no-loadscope-reorder

test-mxnet: .venv/mxnet/test .venv/nvidia/test
	$(MXNET)/pytest tests

test-card: .venv/torch/test .venv/nvidia/test
	$(TORCH)/python -m pytest -p tests.support.card.tier -n $(WORKERS) --dist=worksteal \
		tests/card tests/gpu tests/capture tests/loops --ignore=tests/loops/test_replicas_pytorch.py \
		$(addprefix tests/frameworks/pytorch/test_,loops.py hard_loops.py optimizers.py)

browsers: .venv/torch/test
	$(TORCH)/python tests/support/install_browsers.py

benchmark: .venv/torch/benchmark .venv/mxnet/test .venv/nvidia/test
	$(TORCH)/python -m benchmarks --mxnet-python $(MXNET)/python

# Uses the PyTorch that $(PYTHON) already has, and downloads nothing. A failed test fails the
# target, but only after the benchmark has run.
gpu:
	$(PYTHON) -m pytest tests/gpu; tests=$$?; $(PYTHON) -m benchmarks.gpu && exit $$tests

.venv/torch/demo: setup.cfg
	$(call make_environment,$(PYTHON))
	$(TORCH)/python $(PIP) torch==2.13.0 -e ".[torch,demo]"
	touch $@

.venv/torch/test: .venv/torch/demo
	$(TORCH)/python $(PIP) -e ".[torch,test,test-torch]"
	touch $@

.venv/torch/benchmark: .venv/torch/demo
	$(TORCH)/python $(PIP) -e ".[torch,benchmark]"
	touch $@

.venv/biome/test:
	npm install --silent --no-audit --no-fund --prefix $(@D) @biomejs/biome@2.6.12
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
	$(call make_environment,$(MXNET_PYTHON))
	$(MXNET)/python $(PIP) -e ".[mxnet,test]"
	touch $@
