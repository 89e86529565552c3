PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest/bin
# Most end-to-end tests wait on other processes, so three at a time suit two cores.
PARALLEL := --numprocesses=3 --dist=loadfile

.PHONY: demo test test-fast test-oldest test-oldest-quick lint bench

demo: .venv/installed
	cd examples/flights && ../../$(BIN)/barca run summary --pretty && ../../$(BIN)/barca status --pretty

test: .venv/installed
	tests/support/install-programs $(BIN)/python
	$(BIN)/pytest $(PARALLEL)

test-fast: .venv/installed
	$(BIN)/pytest $(PARALLEL) -m "not ray"

test-oldest: .venv-oldest/installed
	tests/support/install-programs $(OLDEST)/python
	$(OLDEST)/pytest $(PARALLEL)

# The tests that depend most on the libraries' versions, for CI.
test-oldest-quick: .venv-oldest/installed
	$(OLDEST)/pytest $(PARALLEL) -k "test_values or test_hooks or test_sql or test_database or test_ray_compat"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict barca
	$(BIN)/lint-imports

# Barca is measured from a wheel, since an editable install slows every start.
bench: .venv/installed
	@test -d .bench || $(BIN)/python -m venv .bench
	@.bench/bin/pip install --quiet --upgrade pip >&2
	@.bench/bin/pip install --quiet --constraint constraints.txt . >&2
	@$(BIN)/python benchmarks --barca .bench $(if $(ORIGINAL),--original $(ORIGINAL)) \
		$(if $(DAGSTER),--dagster $(DAGSTER)) $(if $(HAMILTON),--hamilton $(HAMILTON)) $(ARGS)

.venv/installed: constraints.txt
.venv-oldest/installed: constraints-oldest.txt
.venv/installed .venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --upgrade pip
	$(@D)/bin/pip install --quiet --constraint $(filter constraints%,$^) --editable '.[dev]'
	touch $@
