"""These tests run in an environment with the real SGLang: see `make test-engines`."""

import importlib.util

collect_ignore_glob = ["on_cpu/*"] if importlib.util.find_spec("sglang") else ["*"]
