"""Where a checkpoint is to be served: an engine's release, a GPU and a number of ranks."""

import importlib.metadata
import re
import reprlib
from typing import NamedTuple

from ...engines.core.releases import release
from ..errors import CannotRun

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
ASSUMED_VERSIONS = {"vllm": "0.36.0", "sglang": "0.5.23"}
"""Where the engine is not installed: the releases that the whole test suite runs on."""


class Gpu(NamedTuple):
    name: str
    sm: int


AMPERE, ADA, HOPPER = Gpu("Ampere", 80), Gpu("Ada", 89), Gpu("Hopper", 90)
BLACKWELL, RTX_BLACKWELL = Gpu("Blackwell", 100), Gpu("RTX Blackwell", 120)
_WORDS = {  # The first match counts: an RTX PRO 6000 is also called Blackwell.
    RTX_BLACKWELL: r"12[01][af]?|rtx ?(50[5-9]0d?|pro|blackwell)|gb10|spark",
    BLACKWELL: r"10[037][af]?|g?b[123]00|blackwell",
    HOPPER: r"90a?|g?h(100|200|800|20)|hopper",
    ADA: r"89|l(4|20|40s?)|rtx ?40[6-9]0d?|ada",
    AMPERE: r"8[06]|a(10g?|30|40|100|800|[456]000)|rtx ?30[6-9]0|ampere",
}


class Stack(NamedTuple):
    engine: str
    version: str
    gpu: Gpu
    tp: int
    ep: int


def in_question(engine: str | None, version: str | None, gpu: str | None, tp: int, ep: int) -> list[Stack]:
    if version is not None and not engine:
        raise CannotRun("--engine-version needs --engine")
    if version is not None and not release(version):
        raise CannotRun(f"--engine-version takes a release such as 0.35.0, got {reprlib.repr(version)}")
    gpus = (HOPPER, BLACKWELL) if gpu is None else (gpu_named(gpu),)
    versions = {name: version or _installed(name) for name in ([engine] if engine else ENGINES)}
    return [
        Stack(name, each.removeprefix("v"), card, tp, ep) for name, each in versions.items() for card in gpus
    ]


def gpu_named(text: str) -> Gpu:
    """By its model, as `nvidia-smi` or a cloud spells it, its architecture or its compute capability."""
    typed = text.strip().lower()
    capability = re.fullmatch(r"(?:sm[_ -]?)?(\d+)\.?(\d[af]?)", typed)
    typed = "".join(capability.groups()) if capability else re.sub(r"[\W_]+|^\d+ ?x", " ", typed)
    for gpu, words in _WORDS.items():
        numbers, _, names = words.partition("|")
        if re.fullmatch(numbers, typed) if capability else re.search(rf"\b({names})\b", typed):
            return gpu
    raise CannotRun(
        f"--gpu {reprlib.repr(text)} is not known. The plugin runs on NVIDIA GPUs from Ampere on: name one, "
        "such as A100, L40S, H200, B200 or 'RTX PRO 6000', or a compute capability, such as sm_90"
    )


def _installed(engine: str) -> str:
    try:
        version = importlib.metadata.version(engine)
    except importlib.metadata.PackageNotFoundError:
        version = ""
    return version if release(version) else ASSUMED_VERSIONS[engine]
