"""Compare an engine's version string with a release number."""

import re


def release(version: str) -> tuple[int, ...] | None:
    """`(0, 35, 0)` for `0.35` or `0.35.0rc1+cu130`. `None` for a build without one, like `0.1.dev7`."""
    found = re.match(r"v?(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", version)
    numbers = tuple(int(number or 0) for number in found.groups()) if found else ()
    return numbers if numbers >= (0, 2) else None


def older_than(version: str, other: str) -> bool:
    """A build that names no release is usually from the engine's main branch, so it counts as the newest."""
    ours, theirs = release(version), release(other)
    return ours is not None and theirs is not None and ours < theirs
