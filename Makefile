# RUN goes before every command that starts Spark or Ray: a sandbox, say.
RUN ?=
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TIERS := horovod or hosts or yarn or s3a or connect or install or pretrained or notebook or manual
PYTEST := $(RUN) $(BIN)/python -m pytest
CONNECT_PYTEST := $(RUN) $(BIN)/python -m tests.connect.client -m pytest tests/connect

.PHONY: install demo lint docs test test-smoke test-horovod test-hosts test-yarn test-install test-all
.PHONY: test-slow test-pretrained test-notebooks test-manual test-s3a test-connect
.PHONY: bench horovod hadoop s3a pretrained connect

install: $(INSTALLED)

$(INSTALLED): setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[all,dev]"
	touch $@

demo: install
	$(RUN) $(BIN)/python examples/digits.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual as a site in site/. Any warning, such as a broken link, is an error.
docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

test: install
	@echo "Skipping the tests that need root (make test-hosts) or a download (make test-horovod,"
	@echo "test-yarn, test-s3a, test-connect, test-install, test-pretrained, test-notebooks,"
	@echo "test-manual), and the slow ones. make test-all runs them all."
	$(PYTEST) -m "not (slow or $(TIERS))"

test-slow: install
	$(PYTEST) -m "slow and not ($(TIERS))"

# These five download the first time, so they run without RUN.
horovod: install
	$(BIN)/orca install-horovod

hadoop: install
	$(BIN)/python -m tests.yarn.fetch

s3a: install
	$(BIN)/python -m tests.orca.data.storage.fetch

pretrained: install
	$(BIN)/python -m tests.orca.train.fetch

connect: install
	$(BIN)/python -m tests.connect.fetch

test-pretrained: pretrained
	$(PYTEST) -m pretrained

test-horovod: horovod
	$(PYTEST) -m "horovod and not hosts"

test-hosts: horovod
	$(PYTEST) -m hosts

test-yarn: hadoop
	$(PYTEST) -m yarn

test-s3a: s3a
	$(PYTEST) -m s3a

test-connect: connect
	$(CONNECT_PYTEST)

# One real test of each tier that `test` leaves out.
test-smoke: horovod hadoop connect
	$(PYTEST) -m smoke
	$(CONNECT_PYTEST) -m smoke

# Downloads packages, so the tests put RUN before their own jobs.
test-install: install
	RUN="$(RUN)" $(BIN)/python -m pytest -m install

test-notebooks: horovod pretrained
	$(PYTEST) -m notebook

test-manual: horovod pretrained
	$(PYTEST) -m manual

test-all: lint docs test test-horovod test-hosts test-yarn test-install test-pretrained
test-all: test-s3a test-connect test-notebooks test-manual test-slow

bench: horovod connect pretrained
	HF_HUB_OFFLINE=1 $(RUN) $(BIN)/python -m benchmarks $(SECTIONS)
