# Triton's Python backend needs numpy 1, and that needs Python 3.11 or 3.12.
PYTHON ?= $(firstword $(foreach name,python3 python3.12 python3.11,$(shell \
	$(name) -c 'import sys; sys.version_info[:2] in [(3, 11), (3, 12)] and print("$(name)")' 2>/dev/null)))
BIN := .venv/bin
# The Python sources are installed in place; only these need another install when they change.
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard kernels/*)
# Paths reach the commands through the environment, so that no character in them is special.
override INPUT := $(value INPUT)
override DATA := $(value DATA)
export INPUT DATA

.PHONY: setup run export serve train test lint bench test-gpu bench-gpu

setup: .venv/.dev

run: .venv/.all
	@if [ -n "$$INPUT" ]; then $(BIN)/covidnets predict $(ARGS) -- "$$INPUT"; else $(BIN)/covidnets demo $(ARGS); fi

serve export: .venv/.all
	@exec $(BIN)/covidnets $@ $(ARGS)

train: .venv/.all
	@$(BIN)/covidnets train "$${DATA:?say where the data set is: make train DATA=path}" $(ARGS)

test: setup
	$(BIN)/pytest $(ARGS)

# mypy follows the wheel's folder mapping only on an installed wheel.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/installed
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --target build/installed .
	cd build/installed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p covidnets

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

$(BIN)/pip:
	@$(or $(PYTHON),$(error covidnets needs Python 3.11 or 3.12; name one with PYTHON=path)) -m venv .venv

.venv/.all .venv/.dev: .venv/.%: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing covidnets[$*] into .venv. The first time takes a few minutes." >&2
	@$(BIN)/pip install --quiet -c constraints.txt scikit-build-core nanobind cmake ninja >&2
	@PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet -c constraints.txt --no-build-isolation -e '.[$*]' >&2
	@touch .venv/.all $@
