# Each command has a virtual environment of its own under .venv, made from pinned versions.
PYTHON ?= python3
PROGRAMS ?= 2000
export NO_MKDOCS_2_WARNING = 1

.PHONY: demo test fuzz bench docs clean
.PRECIOUS: .venv/%/ready

# make demo PHOTO=path/to/picture.jpg
demo: .venv/demo/ready
	.venv/demo/bin/python tutorials/quickstart.py $(if $(PHOTO),"$(PHOTO)")

test: .venv/dev/ready
	.venv/dev/bin/ruff check .
	.venv/dev/bin/ruff format --check .
	.venv/dev/bin/mypy --strict
	PYTHONPATH=. .venv/dev/bin/lint-imports
	.venv/dev/bin/mkdocs build --strict --quiet
	.venv/dev/bin/pytest -q -n auto --maxprocesses 8

fuzz: .venv/dev/ready
	.venv/dev/bin/pytest -q -n auto tests/compiler/test_random_programs.py --programs $(PROGRAMS)

bench: .venv/bench/ready
	.venv/bench/bin/python -m benchmarks

docs: .venv/dev/ready
	.venv/dev/bin/mkdocs serve

clean:
	rm -rf .venv site build *.egg-info

.venv/%/ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpudsl needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv --clear .venv/$*
	.venv/$*/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
