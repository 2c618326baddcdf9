"""Prompt lengths, in tokens, that several parts of `compare` depend on."""

MAX_PROMPT_TOKENS = 2**18
"""The log-probabilities of a longer prompt may not fit the limit on a reply's size."""
DENSE_TOKENS = 2048
"""Up to this length M3 attends to every block, so only later tokens depend on the indexer."""
NEW_TOKENS = 128
"""How many tokens each server samples after a prompt."""


def is_long(prompt_tokens: int) -> bool:
    return prompt_tokens >= DENSE_TOKENS
