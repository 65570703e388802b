PYTHON ?= python3
BIN := .venv/bin
# In the default mode, Python run beside the checkout would take that folder for the package.
EDITABLE := -c constraints.txt --config-settings editable_mode=compat -e
GPU := $(wildcard /dev/nvidia[0-9]* /usr/lib/wsl/lib/libcuda.so*)
FAST := $(addprefix tests/,api control frontend scheduler tap tokenizer wire test_*.py worker/test_pool_size.py)

.PHONY: run test test-cuda test-fast fuzz lint check-install check-kernels

# The model is downloaded on the first start.
run: .venv/installed
	VIRTUAL_ENV=.venv $(BIN)/honcho start

# The tests start hundreds of processes, which need not each compile the package. They often wait for
# those, so a third runner keeps two cores busy.
test: .venv/installed-dev
	$(BIN)/python -m compileall -q minivllm
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 3 --dist loadfile --ignore tests/cuda

# The CUDA checks that need no GPU: Triton's interpreter and its compiler.
test-cuda: .venv/installed-dev
	$(BIN)/python tools/gpu_check.py --no-gpu

# For the edit loop: the pure cores and small units. tests/README.md gives the rule.
test-fast: .venv/installed-dev
	OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 $(BIN)/pytest -q -n 2 --dist worksteal \
		-p tests.support.fast -k 'not gpt2 and not SmolLM2' $(FAST)

# The property tests and the simulation, for much longer and on new inputs.
fuzz: .venv/installed-dev
	OMP_NUM_THREADS=1 HYPOTHESIS_PROFILE=long SEEDS=3000 $(BIN)/pytest -q -n 2 --dist worksteal \
		tests/properties tests/control/test_lost_stages.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The CUDA kernels, compiled for every generation of GPU.
check-kernels: .venv/installed-dev
	$(BIN)/python tools/gpu_check.py --no-gpu --every-target

check-install:
	$(PYTHON) tools/check_install.py wheel

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# pip would take torch's CUDA build, of several GB. uv knows where the CPU build is; if that is out
# of reach, the next rule lets pip choose.
.venv/torch: constraints.txt | $(BIN)/pip
ifeq ($(GPU),)
	-$(BIN)/pip install -q uv && UV_HTTP_RETRIES=1 $(BIN)/uv pip install --python $(BIN)/python \
		--no-deps --torch-backend cpu -c constraints.txt torch
endif
	touch $@

.venv/installed: pyproject.toml .venv/torch
	$(BIN)/pip install $(EDITABLE) .
	touch $@

.venv/installed-dev: pyproject.toml .venv/torch
	$(BIN)/pip install $(EDITABLE) '.[dev]'
	touch $@ .venv/installed
