PYTHON ?= python3
VLLM ?= vllm==0.35.0
SGLANG ?= sglang==0.5.23

.PHONY: smoke test lint test-engines test-vllm test-sglang

smoke: .venv/.ready
	.venv/bin/minimax-plugin smoke

test: .venv/.ready
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest --numprocesses auto --maxprocesses 8

lint: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test-engines: test-vllm test-sglang

test-vllm test-sglang: test-%: .venv-%/.ready
	.venv-$*/bin/python -c 'import $*'
	OMP_NUM_THREADS=1 .venv-$*/bin/python -m pytest --disable-warnings tests/engines/$*

.venv/.ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet uv
	.venv/bin/uv pip install --python .venv/bin/python --editable '.[dev]'
	touch $@

# The engines pin different packages, so each has an environment of its own.
.venv-vllm/.ready: ENGINE = '$(VLLM)'
.venv-sglang/.ready: ENGINE = --prerelease allow '$(SGLANG)'
.venv-%/.ready: .venv/.ready Makefile
	.venv/bin/uv venv --clear --python .venv/bin/python .venv-$*
	.venv/bin/uv pip install --python .venv-$*/bin/python $(ENGINE) pytest --editable .
	touch $@
