# `make serve` and `make test` set up their own virtual environment.
#   make serve MODEL=Qwen/Qwen2.5-VL-3B-Instruct ARGS="--port 8080"
PYTHON ?= python3
VENV ?= .venv
# The version that the tests run against. The package itself takes 2.11 onward.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
# Naming torch each time holds it in place, and Triton at the version that this torch goes with.
# Python compiles the few modules that are used when it first imports them.
INSTALL := $(BIN)/pip install --quiet --no-compile '$(TORCH)'
HAS_GPU := $(shell nvidia-smi --list-gpus > /dev/null 2>&1 && echo yes)
INSTALLED_FROM := pyproject.toml setup.py $(wildcard vlserve/kernels/cpu/native/*)

.PHONY: serve test lint

serve: $(VENV)/.installed $(if $(HAS_GPU),$(VENV)/.cuda)
	$(BIN)/vlserve serve $(MODEL) $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL)
	touch $@

$(VENV)/.installed: $(VENV)/.torch $(INSTALLED_FROM)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.cuda: $(VENV)/.installed
	$(INSTALL) --editable '.[cuda]' || \
		echo "FlashInfer does not install here, so Triton's attention will serve."
	touch $@

$(VENV)/.installed-dev: $(VENV)/.torch $(INSTALLED_FROM)
	$(INSTALL) --editable '.[dev,ray]'
	touch $@ $(VENV)/.installed
