# make lab         open the course in JupyterLab
# make test        run the tests, every notebook included
# make test-reruns run every notebook with each cell twice, and with non-Latin text; slow
# make test-site   build the site, and try it and the explorers in Chromium
# make lint        run ruff and mypy
# make notebooks   re-execute the course in place, headless; NOTEBOOKS=... names only some
# make html        build a site from the stored outputs, in build/html
# make setup       only build the environment, as each of the others does first

PYTHON ?= python3
VENV ?= .venv
NOTEBOOKS ?= notebooks/*.ipynb
RUN := $(VENV)/bin/python -m

.PHONY: lab test test-reruns test-site lint notebooks html setup moved

lab: setup
	$(RUN) jupyterlab --config docs/lab/config.py

# Most of the time goes to starting processes and to small tensors, which use one core.
test: setup
	OMP_NUM_THREADS=1 $(RUN) pytest --numprocesses=2 --dist=worksteal

test-reruns: setup
	$(RUN) pytest tests/rerun_notebooks.py

# Playwright downloads a Chromium only if there is none on the PATH.
test-site: html
	$(RUN) pip install -e '.[browser]'
	command -v chromium || $(RUN) playwright install --only-shell chromium || \
		{ echo "Install Chromium, and try again. On Debian: apt install chromium"; exit 1; }
	$(RUN) pytest tests/browser

lint: setup
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy helpers benchmarks

# Two passes, because nbconvert joins a cell's printed lines before it executes, not after.
notebooks: setup
	$(RUN) nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False $(NOTEBOOKS)
	$(RUN) nbconvert --coalesce-streams $(NOTEBOOKS)

html: $(VENV)/.html-installed
	$(RUN) sphinx --quiet --fresh-env --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/html
	cp build/html/README.html build/html/index.html

setup: $(VENV)/.installed

$(VENV)/.html-installed: $(VENV)/.installed
	$(RUN) pip install -e '.[html]'
	touch $@

# .installed holds the path of this folder. After a move, pip points the environment at the course
# again, and REPAIR mends the rest. Nothing is deleted, so TE need not be compiled again.
# A failed install-te explains itself, and the course runs without it, so set-up carries on.
MOVED := $(shell pwd -P | cmp -s - $(VENV)/.installed || echo moved)
$(VENV)/.installed: pyproject.toml requirements.txt $(MOVED)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "The course needs Python 3.11 or newer. Name one: make PYTHON=python3.12"; exit 1; }
	@$(PYTHON) -c 'import platform as p; exit((p.system(), p.machine()) == ("Darwin", "x86_64"))' || \
		{ echo "The course needs torch 2.11, and PyPI's last torch for Intel Macs is 2.2. Use Colab."; \
		echo "On Apple silicon, name an arm64 Python: make PYTHON=/opt/homebrew/bin/python3"; exit 1; }
	@rm -f $@
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	@$(VENV)/bin/python -c "$$REPAIR"
	$(RUN) pip install -r requirements.txt
	$(RUN) helpers install-te || true
	pwd -P > $@

# Each script of an environment starts by naming its Python with a full path, in one of pip's two
# forms. Write the present path in the second form, which allows spaces. Then write `activate` anew.
define REPAIR
import os, pathlib, re, shlex, sys, venv
folder = pathlib.Path(sys.executable).parent
forms = rb"#!(/.*)/python[\d.]*\n|#!/bin/sh\n'''exec' ['\"]?(/.*)/python.*\n' '''\n"
start = f"#!/bin/sh\n'''exec' {shlex.quote(sys.executable)} \"$$0\" \"$$@\"\n' '''\n"
before = re.match(forms, (folder / "pip").read_bytes())
if before and os.fsdecode(before[1] or before[2]) != str(folder):
    builder = venv.EnvBuilder()
    builder.setup_scripts(builder.ensure_directories(sys.prefix))
    for script in folder.iterdir():
        if script.is_file() and (old := re.match(forms, text := script.read_bytes())):
            script.write_bytes(os.fsencode(start) + text[old.end() :])
endef
export REPAIR
