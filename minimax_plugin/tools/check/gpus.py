"""From a GPU's name, as `nvidia-smi` or a cloud spells it, to its architecture and memory."""

import re
import reprlib
from typing import NamedTuple

from ..errors import CannotRun


class Architecture(NamedTuple):
    name: str
    sm: int
    """The family's lowest compute capability. 0 for AMD."""


AMPERE, ADA, HOPPER = Architecture("Ampere", 80), Architecture("Ada", 89), Architecture("Hopper", 90)
BLACKWELL, RTX_BLACKWELL = Architecture("Blackwell", 100), Architecture("RTX Blackwell", 120)
AMD = Architecture("AMD", 0)

MODELS: dict[Architecture, dict[str, int | None]] = {
    AMPERE: {
        "a100|a800": 80,
        "a40|a6000": 48,
        "a10g?|a30|a5000|rtx ?3090": 24,
        "a4000": 16,
        "rtx ?30[678]0": None,
    },
    ADA: {"l20|l40s?|rtx ?6000 ada": 48, "l4|rtx ?4090d?": 24, "rtx ?40[678]0": None},
    HOPPER: {"h200|h20 ?3e": 141, "h100 nvl": 94, "h100|h800": 80, "h20|gh200": 96, "gh100": None},
    BLACKWELL: {"g?b300": 288, "gb200": 186, "b200": 180, "g?b100": None},
    RTX_BLACKWELL: {
        "(rtx ?)?(pro ?6000|6000 ?pro)": 96,
        "rtx ?pro ?5000": 48,
        "rtx ?5090d?": 32,
        "gb10|spark": 128,
        "rtx ?(pro|50[5-8]0)": None,
    },
    AMD: {"mi35[05]x?": 288, "mi325x?": 256, "mi300x": 192, r"mi\d{2,3}[ax]?|gfx\w+": None},
}
"""Patterns of models, with their nominal memory in GiB. Where two match the same word, the first counts."""
FAMILIES = {
    "ampere": (AMPERE,),
    "ada": (ADA,),
    "hopper": (HOPPER,),
    "rtx blackwell": (RTX_BLACKWELL,),
    "blackwell": (BLACKWELL, RTX_BLACKWELL),
    "amd|instinct|radeon|rocm": (AMD,),
}
"""The architectures that a word can mean. It means the first, unless a model stands beside it."""
CAPABILITIES = {"8[06]": AMPERE, "89": ADA, "90": HOPPER, "10[037]": BLACKWELL, "12[01]": RTX_BLACKWELL}

COUNT = re.compile(r"^([1-9]\d{0,3}) ?[x\u00d7*]|(?<!rt)(?<!gf)[x\u00d7*:] ?([1-9]\d{0,2})$")
MEMORY = re.compile(r"(?<![a-z\d.])([1-9]\d{0,6}(?:\.\d+)?) ?(g|m(?=i?b))(?:i?b)?(?![a-z\d])")
SEPARATOR = re.compile(r"[,;/+&|\n]| or | and ")


class Gpu(NamedTuple):
    architecture: Architecture
    memory_gib: float | None = None
    """`None` if only the architecture was named."""
    number: int | None = None
    """The 8 of `8xH200`."""


def gpu_named(text: str) -> Gpu:
    """By model, architecture or compute capability. A stated size, as in `A100 40GB`, is used."""
    typed = text.strip().lower()
    count, memory = COUNT.search(typed), MEMORY.search(typed)
    names = [name for name in SEPARATOR.split(_without_sizes(typed)) if name.strip()]
    found = [_candidates(name.strip()) for name in names]
    if not found or not all(found):
        raise CannotRun(
            f"--gpu {reprlib.repr(text)} is not known. The plugin runs on NVIDIA GPUs from Ampere on: name "
            "one, such as A100, L40S, H200, B200 or 'RTX PRO 6000', or a compute capability, such as sm_90"
        )
    gpu, *others = set().union(*found)
    if others:
        raise CannotRun(f"--gpu {reprlib.repr(text)} names more than one kind of GPU; check each on its own")
    gib = float(memory[1]) / (1024 if memory[2] == "m" else 1) if memory else gpu.memory_gib
    return Gpu(gpu.architecture, gib, int(count[1] or count[2]) if count else None)


def is_same_model(typed: str, name: str) -> bool:
    """Whether what a user typed can mean the GPU with this full name. An architecture alone means none."""
    gpu = gpu_named(typed)
    number, own_number = (re.findall(r"\d+", _without_sizes(each))[:1] for each in (typed, name))
    return gpu[:2] == gpu_named(name)[:2] and (number == own_number if number else bool(gpu.memory_gib))


def _without_sizes(text: str) -> str:
    return MEMORY.sub(" ", COUNT.sub(" ", text.strip().lower()))


def _candidates(name: str) -> set[Gpu]:
    """Every GPU that one name mentions."""
    if capability := re.fullmatch(r"(?:sm[_ -]?)?(\d+)\.?(\d)[af]?", name):
        digits = capability[1] + capability[2]
        return {Gpu(each) for pattern, each in CAPABILITIES.items() if re.fullmatch(pattern, digits)}
    spaced = re.sub(r"nvidia|[hd]gx|(?<=\d)(sxm|pcie|nvl|hbm|ti|ada)", r" \g<0> ", name)
    rest, found = " ".join(re.findall(r"[a-z\d]+", spaced)), set()
    for architecture, models in MODELS.items():
        for pattern, gib in models.items():
            rest, matches = re.subn(rf"\b({pattern})\b", "", rest)
            if matches:
                found.add(Gpu(architecture, gib))
    for pattern, meanings in FAMILIES.items():
        rest, matches = re.subn(rf"\b({pattern})\b", "", rest)
        if matches and not any(gpu.architecture in meanings for gpu in found):
            found.add(Gpu(meanings[0]))
    return found
