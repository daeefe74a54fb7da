# Every target sets up what it needs. Python 3.10 to 3.12 is the only thing to have beforehand.
PYTHON ?= python3
LEGACY_PYTHON ?= python3.10
WHEEL_PYTHON ?= python3.13
BIN := .venv/bin
LEGACY_BIN := .venv-legacy/bin
INSTALL_FLAGS ?= --compile-bytecode
PIP := pip install --quiet --no-compile
INSTALL := python -m uv pip install --quiet $(INSTALL_FLAGS)
# The TPU build lies apart, as it would overwrite the other. It exists for Linux on x86-64 only.
UNLESS_NO_TPU_BUILD := [ "$$(uname -sm)" != "Linux x86_64" ] ||
TPU_BUILD := --no-deps --upgrade tensorflow-tpu==2.19.1

TRAIN := tpukit train --flagfile=configs/demo.flags --overwrite_output_dir --device=cpu
EVALUATE := tpukit evaluate --model=runs/demo --test_files=demo/test.tsv --device=cpu
PREDICT := tpukit predict --model=runs/demo --input_files=demo/new.txt --device=cpu

.PHONY: demo test test-tensorflow test-jax test-legacy test-slow test-wheel lint

demo: .venv/.installed
	$(BIN)/$(TRAIN)
	$(BIN)/$(EVALUATE)
	$(BIN)/$(PREDICT)

test: test-tensorflow test-jax

test-tensorflow: .venv/.dev
	KERAS_BACKEND=tensorflow $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

test-jax: .venv/.dev
	KERAS_BACKEND=jax $(BIN)/pytest

# What a TPU VM's Python resolves: tf_keras, transformers 4, and the oldest Keras 3 and JAX.
test-legacy: .venv-legacy/.installed
	KERAS_BACKEND=tensorflow $(LEGACY_BIN)/pytest tests/legacy
	KERAS_BACKEND=jax $(LEGACY_BIN)/pytest tests/legacy

# Full-size models from the Hub, and the rest of each sweep.
test-slow: .venv/.dev .venv-legacy/.installed
	KERAS_BACKEND=tensorflow $(BIN)/pytest -m slow
	KERAS_BACKEND=jax $(BIN)/pytest -m slow
	KERAS_BACKEND=tensorflow $(LEGACY_BIN)/pytest -m slow tests/legacy

# The demo as on Colab: from a wheel, away from the checkout, with the newest that [jax] resolves.
test-wheel:
	set -ex; unset PYTHONPATH KERAS_BACKEND; \
	folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; \
	mkdir "$$folder/source"; \
	cp -R tpukit setup.py pyproject.toml README.md "$$folder/source"; \
	cp -R configs demo "$$folder"; \
	$(WHEEL_PYTHON) -m venv "$$folder/venv"; \
	cd "$$folder"; PATH="$$folder/venv/bin:$$PATH"; \
	pip wheel --quiet --no-deps ./source; \
	pip install --quiet "$$(echo tpukit-*.whl)[jax]"; \
	pip freeze | grep -Ei '^(jax|keras|numpy|tensorflow|transformers)'; \
	$(TRAIN) --backend=jax; \
	$(EVALUATE) --backend=jax; \
	$(PREDICT) --backend=jax; \
	$(TRAIN) --output_dir=runs/default

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/$(PIP) uv
	$(BIN)/$(INSTALL) --editable '.[cpu]'
	touch $@

# PyTorch comes first and through pip, whose settings may name a build without CUDA.
# keras-hub and tf-keras come without their requirements, which would replace TensorFlow.
.venv/.dev: .venv/.installed
	$(BIN)/$(PIP) --no-deps $$(grep -o 'torch==[0-9.]*' setup.py)
	$(BIN)/$(INSTALL) --editable '.[cpu,dev]'
	$(BIN)/$(INSTALL) --no-deps keras-hub==0.22.2
	$(UNLESS_NO_TPU_BUILD) $(BIN)/$(INSTALL) --target .venv/tensorflow-tpu $(TPU_BUILD)
	touch $@

.venv-legacy/.installed: setup.py
	$(LEGACY_PYTHON) -m venv .venv-legacy
	$(LEGACY_BIN)/$(PIP) uv
	$(LEGACY_BIN)/$(INSTALL) --editable '.[cpu,jax]' jax==0.6.2 transformers==4.57.6 pytest gcp-storage-emulator
	$(LEGACY_BIN)/$(INSTALL) --no-deps tf-keras==2.19.0
	$(UNLESS_NO_TPU_BUILD) $(LEGACY_BIN)/$(INSTALL) --target .venv-legacy/tensorflow-tpu $(TPU_BUILD)
	touch $@
