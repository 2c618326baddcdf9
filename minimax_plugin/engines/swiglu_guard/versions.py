"""The releases whose source the rules come from.

This range does not limit a rule. A rule holds for every later release, and for builds that name no release,
until a release is known to fix the fault. Such a rule tests `older_than(version, that_release)`.
"""

from ..core.releases import release

READ = {"vllm": ("0.33.0", "0.36.0"), "sglang": ("0.5.22", "1.0.1")}
"""The first and last releases whose source was read."""


def within(version: str, first: str = "", last: str = "") -> bool:
    """Both ends count, and either may be open. A build that names no release is within nothing."""
    at = release(version)
    return at is not None and (release(first) or at) <= at <= (release(last) or at)
