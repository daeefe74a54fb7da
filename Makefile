# Every target sets up what it needs. Python 3.10 to 3.12 is the only thing to have beforehand.
PYTHON ?= python3
LEGACY_PYTHON ?= python3.10
BIN := .venv/bin
TPU_BUILD := --no-deps --upgrade tensorflow-tpu==2.19.1

.PHONY: demo test test-slow test-legacy lint

demo: .venv/.installed
	$(BIN)/tpukit train --flagfile=configs/demo.flags --overwrite_output_dir
	$(BIN)/tpukit evaluate --model=runs/demo --test_files=demo/test.tsv
	$(BIN)/tpukit predict --model=runs/demo --input_files=demo/new.txt

test: .venv/.dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

# Full-size models from the Hub, against PyTorch.
test-slow: .venv/.dev
	$(BIN)/pytest -m slow

# Scripts that use tf_keras and the TensorFlow models of transformers 4.
test-legacy: .venv-legacy/.installed
	.venv-legacy/bin/pytest tests/legacy

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[cpu]'
	touch $@

# The TPU build lies apart, as it would overwrite the other. It exists for Linux on x86-64 only.
.venv/.dev: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[cpu,dev]'
	$(BIN)/pip install --quiet --no-deps keras-hub==0.22.2  # its own would replace TensorFlow
	[ "$$(uname -sm)" != "Linux x86_64" ] || $(BIN)/pip install --quiet --target .venv/tensorflow-tpu $(TPU_BUILD)
	touch $@

.venv-legacy/.installed: setup.py
	$(LEGACY_PYTHON) -m venv .venv-legacy
	.venv-legacy/bin/pip install --quiet --editable '.[cpu]' tf-keras==2.19.0 transformers==4.57.6 pytest gcp-storage-emulator
	[ "$$(uname -sm)" != "Linux x86_64" ] || .venv-legacy/bin/pip install --quiet --target .venv-legacy/tensorflow-tpu $(TPU_BUILD)
	touch $@
