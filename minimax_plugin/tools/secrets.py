"""Mask keys, tokens and passwords in whatever the tools print."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping

FRAGMENT_LENGTH = 8
"""A message may quote only part of a secret, so any fragment of this length is masked."""
_NOUN = r"(?:key|token|secret|password|passwd|passphrase|credentials?)(?:[_-]id)?"
NAME = re.compile(rf"{_NOUN}$", re.IGNORECASE)
_IN_TEXT = re.compile(
    rf"""[\w-]{_NOUN}['"]?(?:=|: ?(?=['"]))['"]?([^\s'",;&)}}]{{8,}})"""
    r"|://[^\s/:@]{0,256}:([^\s/]{1,256})@|\bBearer ([\w.~+/=-]{8,})|\b(hf_[A-Za-z0-9]{20,})",
    re.IGNORECASE,
)
"""Finds unknown secrets by their form: `api_key='...'`, a URL's password, a bearer or Hugging Face token."""
_NO_SECRETS = ("true", "false", "none", "empty")
_remembered: set[str] = set()


def remember(variables: Mapping[str, str], words: Iterable[str]) -> None:
    """From now on, mask the secrets in this environment and command line too."""
    _remembered.update(_in_variables(variables))
    words = list(words)
    for word, bare in zip(words, without_values(words), strict=True):
        if word != bare:
            _remembered.add(word.removeprefix(bare.removesuffix("...")))


def without_values(words: Iterable[str]) -> Iterator[str]:
    """A command line with `...` for the values of flags that are named like secrets."""
    secret = False
    for word in words:
        if word.startswith("--"):
            flag, equals, _ = word.partition("=")
            secret = bool(NAME.search(flag))
            yield f"{flag}=..." if secret and equals else word
        else:
            secret = secret and not re.fullmatch(r"-[a-z]{1,3}", word)
            yield "..." if secret else word


def _in_variables(variables: Mapping[str, str]) -> Iterator[str]:
    for name, value in variables.items():
        if NAME.search(name):
            yield value.strip()
        elif name.lower().endswith("_proxy"):  # The password in [SCHEME://]USER:PASSWORD@HOST.
            yield value.split("://")[-1].rpartition("@")[0].partition(":")[2]


def masked(text: str) -> str:
    """`text` with `*` for each character of a secret."""
    spans = [found.span(found.lastindex or 0) for found in _IN_TEXT.finditer(text)]
    fragments = set()
    for secret in {*_remembered, *_in_variables(os.environ)}:
        is_path = secret.startswith("/") and os.access(secret, os.F_OK)  # Such as that of an --ssl-key.
        if len(secret) >= FRAGMENT_LENGTH and not is_path:
            fragments |= {
                secret[at : at + FRAGMENT_LENGTH] for at in range(len(secret) - FRAGMENT_LENGTH + 1)
            }
        elif 3 <= len(secret) < FRAGMENT_LENGTH and secret.lower() not in _NO_SECRETS:
            spans += [found.span() for found in re.finditer(rf"(?<!\w){re.escape(secret)}(?!\w)", text)]
    spans += [
        (at, at + FRAGMENT_LENGTH) for at in range(len(text)) if text[at : at + FRAGMENT_LENGTH] in fragments
    ]
    hidden = {at for span in spans for at in range(*span)}
    return "".join("*" if at in hidden else character for at, character in enumerate(text))
