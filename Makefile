PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test pytest lint docs benchmarks

demo: .venv/demo
	$(BIN)/skfairdro demo --plot

test: $(INSTALLED)
	$(MAKE) --jobs 2 --output-sync pytest lint docs

pytest: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/sphinx-build -q -W --keep-going docs docs/_build

# DATA is the folder of public tables that docs/benchmarks/index.md lists.
benchmarks: .venv/benchmarks
	$(BIN)/python benchmarks/run_all.py --data "$(DATA)"

.venv/demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[plot]" "torch==2.13.0"
	touch $@

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -e ".[dev]"
	touch $@

.venv/benchmarks: $(INSTALLED)
	$(BIN)/pip install --quiet -e ".[dev,peers]"
	touch $@
