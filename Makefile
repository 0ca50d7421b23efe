# make setup    install into .venv
# make demo     search gemm_allgather: on the GPU if there is one, else on the simulator
# make test     run the tests; those that need a GPU, Chromium or mpirun skip without it
# make lint     ruff, mypy and import-linter
#
# EXTRAS names optional dependencies, such as `make setup EXTRAS=nvcc`. With an NVIDIA GPU the default is cuda.

SUITABLE := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$p -c '$(SUITABLE)' 2>/dev/null && echo $$p && break; done)
EXTRAS ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda)
BIN := .venv/bin

comma := ,
# A stamp for each extra, so that each is installed once, and again when setup.cfg changes.
INSTALLED := $(addprefix .venv/installed-,base $(subst $(comma), ,$(EXTRAS)))

.PHONY: setup demo test lint clean
.NOTPARALLEL:

# The simulator is built once for each compiler. Doing it here spares the first command the wait.
setup: $(INSTALLED)
	@$(BIN)/python -m cuco_ray.backends.sim

demo: setup
	$(BIN)/cuco-ray run gemm_allgather --candidates 24

test: setup .venv/installed-dev .venv/installed-torch .venv/installed-nvcc
	$(BIN)/python -m pytest -n logical --maxprocesses 4 --dist loadgroup --no-loadscope-reorder $(PYTEST_ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

clean:
	rm -rf .venv build dist cuco_ray.egg-info

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "cuco-ray needs Python 3.11 or later: make setup PYTHON=/path/to/python" >&2; exit 2; }
	$(PYTHON) -m venv .venv || { rm -f $@; exit 2; }

.venv/installed-%: setup.cfg | $(BIN)/python
	@echo "Installing into .venv, which takes a minute or two."
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.$(if $(filter-out base,$*),[$*])'
	@touch $@
