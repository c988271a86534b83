# make lab         open the course in JupyterLab
# make test        run the tests, every notebook included
# make lint        run ruff and mypy
# make notebooks   re-execute the course in place, headless; NOTEBOOKS=... names only some
# make html        build a site from the stored outputs, in build/html
# make setup       only build the environment, as each of the others does first

PYTHON ?= python3
VENV ?= .venv
NOTEBOOKS ?= notebooks/*.ipynb
RUN := $(VENV)/bin/python -m

.PHONY: lab test lint notebooks html setup

lab: setup
	$(RUN) jupyterlab notebooks

test: setup
	$(RUN) pytest

lint: setup
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy helpers

# Two passes, because nbconvert joins a cell's printed lines before it executes, not after.
notebooks: setup
	$(RUN) nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False $(NOTEBOOKS)
	$(RUN) nbconvert --coalesce-streams $(NOTEBOOKS)

html: $(VENV)/.html-installed
	$(RUN) sphinx --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/html
	cp build/html/README.html build/html/index.html

setup: $(VENV)/.installed

$(VENV)/.html-installed: $(VENV)/.installed
	$(RUN) pip install -e '.[html]'
	touch $@

# A failed install-te explains itself, and the course runs without it, so set-up carries on.
$(VENV)/.installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "The course needs Python 3.11 or newer. Name one: make PYTHON=python3.12"; exit 1; }
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(RUN) pip install -r requirements.txt
	$(RUN) helpers install-te || true
	touch $@
