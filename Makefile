# Every target sets up .venv by itself, and passes ARGS to the program that it runs.

PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)

BIN := .venv/bin
CLOUDS := .[azure,gcs]
PROGRAMS := etcd java jq minio postgres valkey-server
UV := $(BIN)/uv pip
PIP := $(BIN)/python -m pip --disable-pip-version-check

# Paths and URLs go by the environment, so that neither make nor the shell reads their $, & or ".
export DEMO_INPUT := $(value INPUT)
export DEMO_STORE := $(value STORE)
unexport INPUT STORE

.PHONY: help install demo test lint bench soak simulate pipeline hosts interop clouds fuzz screenshot \
	constraints

help:
	@echo "make demo [INPUT=path] [STORE=url]   count words through journals, a consumer and Spark"
	@echo "make test                            lint, types and every test"
	@echo "make install                         put the tidings command in $(BIN)"
	@echo "make bench | soak | simulate         benchmarks | real faults | simulated faults"
	@echo "make pipeline                        whole Spark pipelines, one on a cluster with kills"
	@echo "make hosts                           ray up on three test hosts, as root"
	@echo "make interop GAZETTE=folder          test beside the gazctl and gazette there"
	@echo "make clouds | fuzz                   GCS and Azure on their emulators | fuzz the parsers"
	@echo "make screenshot                      take the README's picture of the console again"
	@echo "make constraints                     pin what pyproject.toml now needs"

install: .venv/installed

demo: .venv/installed
	@exec $(BIN)/tidings demo $${DEMO_STORE:+--store "$$DEMO_STORE"} $(ARGS) \
		$${DEMO_INPUT:+-- "$$DEMO_INPUT"}

# mypy takes one core and downloads mostly wait, so all that comes before the tests is done at once.
test: .venv/installed-dev
	@$(MAKE) --no-print-directory --jobs lint .venv/collected $(PROGRAMS:%=program-%)
	$(BIN)/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile \
		--no-loadscope-reorder $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python -m bench $(ARGS)

soak: .venv/installed-dev
	$(BIN)/python -m tests.soak $(ARGS)

simulate: .venv/installed-dev
	$(BIN)/python -m tests.simulator $(ARGS)

pipeline: .venv/installed-dev
	$(BIN)/python -m pytest tests/pipeline/end_to_end.py $(ARGS)

hosts: .venv/installed-dev program-etcd program-java program-minio
	unshare --net $(BIN)/python -m pytest tests/hosts/on_hosts.py --capture=no --exitfirst $(ARGS)

interop: .venv/installed-dev
	$(BIN)/python -m pytest tests/interop/against_gazette.py $(ARGS)

clouds: .venv/installed-clouds
	$(BIN)/python -m pytest tests/storage/against_emulators.py $(ARGS)

fuzz: .venv/installed-fuzz
	$(BIN)/python -m tests.fuzz $(ARGS)

screenshot: .venv/installed-dev
	$(BIN)/python -m tests.console.picture

# Pins that still fit are kept. ARGS=--upgrade moves them all.
constraints: .venv/created
	$(UV) compile pyproject.toml --quiet --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --output-file constraints.txt $(ARGS)

program-%: .venv/installed-dev
	@$(BIN)/python -m tidings.cluster.programs $*

# Or each worker would rewrite and compile every test. The run itself reports one that is broken.
.venv/collected: .venv/installed-dev
	@PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --collect-only >/dev/null 2>&1 || true
	@$(BIN)/python -m compileall -q tests >/dev/null || true
	@touch $@

.venv/created:
	@test -n "$(PYTHON)" || { echo "Tidings needs Python 3.11 or later: give PYTHON=path" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(PIP) install --quiet --constraint constraints.txt uv
	@touch $@

# uv is several times faster, but only pip knows a mirror or certificate from pip's settings.
# Ray starts many processes, and each would otherwise compile what it imports.
define install
	@echo "Installing Tidings and its dependencies into .venv"
	@if $(PIP) config list | grep -q index-url \
		|| ! $(UV) install --quiet --python $(BIN)/python --compile-bytecode \
			--constraint constraints.txt --editable '$(1)'; \
	then $(PIP) install --quiet --constraint constraints.txt --editable '$(1)'; fi
	@$(BIN)/python -m compileall -q tidings/*.py tidings/*/
	@touch .venv/installed $@
endef

.venv/installed: .venv/created pyproject.toml constraints.txt
	$(call install,.)

.venv/installed-dev: .venv/created pyproject.toml constraints.txt
	$(call install,.[dev])

.venv/installed-clouds: .venv/installed-dev
	$(call install,$(CLOUDS))

.venv/installed-bench: .venv/installed-dev
	$(call install,.[bench])

.venv/installed-fuzz: .venv/installed-dev
	$(call install,.[fuzz])
