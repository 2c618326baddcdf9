"""These tests run in an environment with the real vLLM: see `make test-engines`."""

import importlib.util
import os

import torch

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["*"]

if not torch.cuda.is_available():
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
