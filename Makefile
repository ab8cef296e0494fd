PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Without npm, the test of the JavaScript example is skipped.
WEB := $(if $(shell command -v npm),examples/deploy/node_modules/.ready)

.PHONY: demo test test-gpu test-oldest check fuzz setup

demo: $(READY)
	$(BIN)/mpcompile lint specs/models/gcn.mp
	$(BIN)/python examples/karate.py --onnx build/karate.onnx

test: check $(WEB)
	$(BIN)/pytest -q -n 2

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

SEEDS ?= 0:500
fuzz: $(READY)
	$(BIN)/python -m tests.fuzz --seeds $(SEEDS)
	$(BIN)/python -m tests.fuzz --seeds $(SEEDS) --misuse

# The tests on the oldest Python, with each `name>=X.Y` of pyproject.toml held to X.Y.*. Torch brings its Triton.
OLDEST ?= build/oldest
test-oldest:
	python3.11 -m venv $(OLDEST)
	grep -oE '[a-z][a-z0-9_-]*>=[0-9]+\.[0-9]+' pyproject.toml | sed '/^triton/d; s/>=\(.*\)/==\1.*/' > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet -c $(OLDEST)/constraints.txt -e ".[test]"
	$(OLDEST)/bin/pytest -q -n 2

# The suite as it is, then with the kernels of CPU tensors moved to the GPU, then the fuzzer.
test-gpu: $(READY)
	$(BIN)/pytest -q -n 4
	$(BIN)/pytest -q -n 4 -p tests.on_gpu --ignore tests/backends/llvm/test_kernel_targets.py
	$(BIN)/python -m tests.on_gpu --seeds $(SEEDS)

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	$(BIN)/python -m compileall -q mpcompile
	touch $@

examples/deploy/node_modules/.ready: examples/deploy/package.json
	cd examples/deploy && npm install --no-package-lock --ignore-scripts --no-audit --no-fund
	touch $@
