PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/installed
	cd examples/flights && ../../$(BIN)/barca run summary --pretty && ../../$(BIN)/barca status --pretty

# Most end-to-end tests wait on other processes, so three at a time suit two cores.
test: .venv/installed
	$(BIN)/pytest --numprocesses=3 --dist=loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict barca
	$(BIN)/lint-imports

# Barca is measured from a wheel, since an editable install slows every start.
bench: .venv/installed
	@test -d .bench || $(BIN)/python -m venv .bench
	@.bench/bin/pip install --quiet --constraint constraints.txt . >&2
	@$(BIN)/python benchmarks --barca .bench $(if $(ORIGINAL),--original $(ORIGINAL)) \
		$(if $(DAGSTER),--dagster $(DAGSTER)) $(if $(HAMILTON),--hamilton $(HAMILTON)) $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
