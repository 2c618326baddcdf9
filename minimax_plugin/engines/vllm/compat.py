"""The versions of vLLM that were tested, and what differs between them."""

from ..core.patching import Engine

VLLM = Engine("vLLM", "vllm", tested=("0.35.0",))
