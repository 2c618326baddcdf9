PYTHON ?= python3
VLLM ?= vllm==0.36.0
SGLANG ?= sglang==0.5.23
# The other versions that are supported, and one from before them. Each is laid over its engine's environment.
WINDOW = vllm-0.35.0 vllm-0.34.0 sglang-1.0.1 vllm-0.33.0 sglang-0.5.22 vllm-0.20.2

.PHONY: smoke test lint test-engines test-vllm test-sglang test-window

smoke: .venv/.ready
	.venv/bin/minimax-plugin smoke

test: .venv/.ready
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest --numprocesses auto --maxprocesses 8

lint: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test-engines: test-vllm test-sglang test-window

test-vllm test-sglang: test-%: .venv-%/.ready
	.venv-$*/bin/python -c 'import $*'
	OMP_NUM_THREADS=1 .venv-$*/bin/python -m pytest --disable-warnings tests/engines/$*

test-window: $(WINDOW:%=window-%)

window-%: NAME = $(firstword $(subst -, ,$*))
window-%: TESTS = -m window $(shell grep -l mark.window tests/engines/$(NAME)/test_*.py)
window-vllm-0.20.2: TESTS = tests/engines/vllm/test_older.py
# vLLM 0.33 to 0.35 do not allow the transformers that 0.36 installs. All of them allow this one.
window-vllm-%: ALSO = transformers==5.19.0 orjson
window-vllm-0.20.2: ALSO = transformers==5.19.0 orjson gguf
window-sglang-1.0.1: ALSO = blake3 meteorjson
$(filter window-vllm-%,$(WINDOW:%=window-%)): .venv-vllm/.ready
$(filter window-sglang-%,$(WINDOW:%=window-%)): .venv-sglang/.ready
window-%:
	.venv/bin/uv pip install --quiet --python .venv-$(NAME)/bin/python --no-deps --target .venv-window/$* \
		$(subst -,==,$*) $(ALSO)
	PYTHONPATH=.venv-window/$* OMP_NUM_THREADS=1 .venv-$(NAME)/bin/python -m pytest --disable-warnings $(TESTS)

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
