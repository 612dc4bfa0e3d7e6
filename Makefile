PYTHON ?= python3
BIN := .venv/bin
ARGS ?= --config=configs/tis.py --workdir=runs/tis
LATEX := pdflatex -halt-on-error -interaction=nonstopmode paper

.PHONY: run test test-slow lint docs paper install oracles

run: install
	$(BIN)/python main.py $(ARGS)

test: .venv/dev-installed
	$(BIN)/python -m pytest -n 2 -q -rs -m "not slow"

test-slow: .venv/dev-installed
	$(BIN)/python -m pytest -n 2 -q -rs -m slow

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev-installed
	$(BIN)/python docs/generate.py
	$(BIN)/sphinx-build -q -W docs docs/_build

paper: install
	$(BIN)/python results/publish.py
	cd paper && $(LATEX) && bibtex -terse paper && $(LATEX) && $(LATEX)

install: .venv/installed

# The tests that compare with PyTorch and transformers skip without these. They are large.
oracles: .venv/dev-installed
	$(BIN)/python -m pip install -q -c requirements.txt torch==2.13.0 transformers==5.27.1

.venv/installed: requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("tidxflow needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --disable-pip-version-check --no-deps -r requirements.txt
	touch $@

.venv/dev-installed: .venv/installed requirements-dev.txt
	$(BIN)/python -m pip install -q --disable-pip-version-check --no-deps -r requirements-dev.txt
	touch $@
