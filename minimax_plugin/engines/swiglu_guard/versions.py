"""Which releases of an engine a rule holds for."""

import re

READ = {"vllm": ("0.33.0", "0.36.0"), "sglang": ("0.5.22", "1.0.1")}
"""The first and last releases whose source the rules come from."""


def release(version: str) -> tuple[int, ...] | None:
    """`(0, 35, 0)` for `0.35` or `0.35.0rc1+cu130`. `None` for a build without one, like `0.1.dev7`."""
    found = re.match(r"v?(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", version)
    numbers = tuple(int(number or 0) for number in found.groups()) if found else ()
    return numbers if numbers >= (0, 2) else None


def within(version: str, first: str = "", last: str = "") -> bool:
    """Both ends count, and either may be open. A build that names no release is within nothing."""
    at = release(version)
    return at is not None and (release(first) or at) <= at <= (release(last) or at)
