# Each target makes its own virtual environment. PYTHON chooses the interpreter, and ARGS goes to
# the program: make demo ARGS="--level O2 --dtype float16". For a GPU, add EXTRAS=cuda13.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?=

comma := ,
flavour := $(if $(EXTRAS),-$(EXTRAS))
examples := $(VENV)/examples$(flavour)
dev := $(VENV)/dev$(flavour)

.PHONY: demo test lint notebooks

demo: $(examples)/installed
	$(examples)/bin/python -m examples.digits $(ARGS)

test: $(dev)/installed
	$(dev)/bin/python -m pytest -q --numprocesses logical --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(dev)/installed
	$(dev)/bin/ruff check .
	$(dev)/bin/ruff format --check .
	$(dev)/bin/mypy

notebooks: $(dev)/installed
	$(dev)/bin/jupyter-execute $(ARGS) notebooks/*.ipynb

.PRECIOUS: $(VENV)/%/installed
$(VENV)/%$(flavour)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "amptool needs Python 3.11 or newer: make PYTHON=python3.12 ..."; exit 1; }
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$*$(if $(EXTRAS),$(comma)$(EXTRAS))]"
	touch $@
