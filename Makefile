# Triton runs covidnets in Python 3.12. NVIDIA's container has no other, and the bundled server
# needs numpy 1, which ends there. pyenv hides a version that is not asked for.
PYTHON ?= $(shell PYENV_VERSION=3.12 python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null)
BIN := .venv/bin
# The Python sources are installed in place; only these need another install when they change.
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard kernels/*)
# What each environment holds. Each includes the one before it, and only the first lacks torch.
EXTRAS_run := triton,listen
EXTRAS_all := all
EXTRAS_dev := dev
EXTRAS_gpu := dev,tensorrt
# Only the GPU engines and one's own checkpoints need torch.
GPU = $(shell command -v nvidia-smi)
OWN_CHECKPOINTS := $(if $(filter export,$(MAKECMDGOALS)),$(shell for word in $(ARGS); do \
	[ -e "$$word" ] && find -H "$$word" -maxdepth 1 -name '*.safetensors'; done))
# Paths reach the commands through the environment, so that no character in them is special.
override INPUT := $(value INPUT)
override DATA := $(value DATA)
export INPUT DATA

.PHONY: setup run export serve train test lint references bench test-gpu bench-gpu gpu-run

setup: .venv/.dev

run: .venv/.run
	@if [ -n "$$INPUT" ]; then $(BIN)/covidnets predict $(ARGS) -- "$$INPUT"; else $(BIN)/covidnets demo $(ARGS); fi

serve export: .venv/.$(if $(GPU)$(OWN_CHECKPOINTS),all,run)
	@exec $(BIN)/covidnets $@ $(ARGS)

train: .venv/.all
	@$(BIN)/covidnets train "$${DATA:?say where the data set is: make train DATA=path}" $(ARGS)

# Two workers, which each take whole files. Threads that spin would hold up the other one.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -p no:benchmark $(ARGS)

# mypy and import-linter follow the wheel's folder mapping only on an installed wheel.
# -S keeps the editable install from taking its place.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/installed
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --target build/installed \
		--config-settings wheel.cmake=false .
	cd build/installed && PYTHONPATH=$$(echo ../../.venv/lib/*/site-packages) \
		../../$(BIN)/python -S ../../$(BIN)/lint-imports --no-logo ../../pyproject.toml
	cd build/installed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p covidnets

# After any change to the shipped checkpoints.
references: .venv/.all
	$(BIN)/python -m covidnets.export.references

# With URL=host:port, only the latencies of that running server are measured.
bench: setup
	mkdir -p build
	COVIDNETS_BENCH_URL='$(URL)' $(BIN)/pytest $(if $(URL),benchmarks/test_latency.py,benchmarks --ignore benchmarks/gpu) \
		--benchmark-json build/benchmarks.json --benchmark-quiet $(ARGS); \
		status=$$?; $(BIN)/python -m benchmarks.report build/benchmarks.json && exit $$status

# With PYTEST=command, these use that command's environment and install nothing.
test-gpu: $(if $(PYTEST),,setup)
	$(or $(PYTEST),$(BIN)/pytest) tests/gpu -m gpu $(ARGS)

bench-gpu: $(if $(PYTEST),,setup)
	$(or $(PYTEST),$(BIN)/pytest) benchmarks/gpu $(ARGS)

# Tests, tunes and benchmarks. With PYTHON_GPU=command, it uses that Python and installs nothing.
gpu-run: $(if $(PYTHON_GPU),,.venv/.gpu)
	$(or $(PYTHON_GPU),$(BIN)/python) -m benchmarks.gpu $(ARGS)

NO_PYTHON := Triton needs Python 3.12. Install it (for example: uv python install 3.12), \
	name one with PYTHON=path, or install micromamba, which fetches it

$(BIN)/pip3.12:
	@$(if $(PYTHON),"$(PYTHON)" -V | grep -q ' 3\.12\.',command -v micromamba >/dev/null) || \
		{ echo "$(NO_PYTHON)" >&2; exit 2; }
	@rm -rf .venv
	@$(if $(PYTHON),,micromamba create -y -q -p "$$PWD/.venv/python" -c conda-forge python=3.12 >&2)
	@"$(or $(PYTHON),.venv/python/bin/python)" -m venv .venv

# Unlike -c, the variables also reach the builds of packages that have no wheel.
.venv/.run .venv/.all .venv/.dev .venv/.gpu: .venv/.%: $(BUILD_INPUTS) | $(BIN)/pip3.12
	@echo "Installing covidnets[$(EXTRAS_$*)] into .venv. The first time takes a few minutes." >&2
	@PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt \
		$(BIN)/pip install --quiet -e '.[$(EXTRAS_$*)]' >&2
	@$(if $(and $(GPU),$(filter run,$*)),echo "To use this machine's GPU: make export" >&2)
	@touch .venv/.run $(if $(filter dev gpu,$*),.venv/.all .venv/.dev) $@
