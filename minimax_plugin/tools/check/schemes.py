"""How a `quantization_config` says that each module is quantised."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from pydantic_core import SchemaError, SchemaValidator, core_schema

from ...checkpoint.config import Config, ModelSettings
from ...checkpoint.quantization import UNQUANTIZED, Format, QuantConfig, as_list, parse_quant_config

MAX_LAYERS, MAX_PATTERNS, MAX_FORMATS = 256, 4096, 64
IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
PREFIXES = ("model.", "language_model.model.", "model.language_model.")
RENAMED = {
    "block_sparse_moe": "mlp",
    "index_q_proj": "indexer.q_proj",
    "index_k_proj": "indexer.k_proj",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
}
"""From the published names to transformers', in which a quantiser may have written its lists."""
EXPERTS = "block_sparse_moe.experts.0.w2"
"""One module that represents all of a layer's routed experts."""
FIXED_GROUPS = {"nvfp4": 16, "mxfp": 32, "_pb_": 128}
"""Formats whose name settles the group size. ModelOpt writes `pb` for per block."""


class Scheme(NamedTuple):
    label: str
    """The words for it in messages."""
    bits: float | None
    """For one weight, with its share of the scales. `None` for an unknown format."""
    group: int = 1
    """How many neighbouring input columns share a scale. 1 if a row can be split anywhere."""
    blocks: bool = False
    """Whether the config calls the groups blocks."""


PLAIN, QUANTISED = "unquantised", "quantised"
PLAIN_SCHEME = Scheme(PLAIN, 16)


class Unreadable(Exception):
    """The config's lists of modules are too large or too complex to check."""


class Names:
    """A config's list of modules: names, parts of names, globs, and patterns after `re:`."""

    def __init__(self, entries: Iterable[str]) -> None:
        texts = {entry.strip() for entry in entries}
        globs = {text for text in texts if "*" in text and not text.startswith("re:")}
        patterns = [text[3:] for text in texts if text.startswith("re:")]
        patterns += [".*".join(map(re.escape, glob.split("*"))) + "$" for glob in globs]
        if len(patterns) > MAX_PATTERNS:
            raise Unreadable(f"a list has more than {MAX_PATTERNS:,} patterns")
        self._names = set(map(unprefixed, texts))
        try:  # pydantic's regex engine takes linear time. `re` can take exponential time on a bad pattern.
            schema = core_schema.str_schema(pattern=f"^(?:{'|'.join(patterns)})")
            self._pattern = SchemaValidator(schema) if patterns else None
        except (SchemaError, UnicodeError):
            raise Unreadable("a pattern is malformed, too large, or looks ahead or behind") from None

    def __contains__(self, module: str) -> bool:
        for name in spellings(module):
            parts = name.split(".")
            ends = range(len(parts) + 1)
            if any(".".join(parts[start:end]) in self._names for end in ends for start in range(end)):
                return True
            if self._pattern and any(self._pattern.isinstance_python(each + name) for each in PREFIXES):
                return True
        return False


class Schemes:
    """The scheme of each module: that of the first list that names it, or else the default."""

    def __init__(self, quant: Config, settings: ModelSettings) -> None:
        self.unreadable: str | None = None
        """Why the lists were not read. Every module then counts as quantised like the experts."""
        keys, experts = parse_quant_config(quant), getattr(settings.quantization, "experts", UNQUANTIZED)
        self._experts = _experts_scheme(keys, experts)
        self._listed = cache(self._first_listed)
        try:
            self._lists, self._default = _read_lists(keys, _ignored(quant), self._experts)
        except Unreadable as error:
            self._lists, self._default, self.unreadable = [], self._experts, str(error)
        # A config may target the experts by their class, which no name here would match.
        modules = [f"layers.{layer}.{EXPERTS}" for layer in settings.routing.layers[:MAX_LAYERS]]
        self._experts_are_listed = any(self._listed(module) not in (None, PLAIN_SCHEME) for module in modules)

    def of(self, layer: int, module: str) -> Scheme:
        """Layers beyond the first `MAX_LAYERS` are assumed to be like the last of those."""
        name = f"layers.{min(layer, MAX_LAYERS - 1)}.{module}"
        unlisted_experts = ".experts." in name and not self._experts_are_listed
        return self._listed(name) or (self._experts if unlisted_experts else self._default)

    def _first_listed(self, module: str) -> Scheme | None:
        return next((scheme for names, scheme in self._lists if module in names), None)


def _experts_scheme(quant: QuantConfig, name: str) -> Scheme:
    for group in quant.config_groups.values():
        if group.name in name.split("+"):
            return _scheme(f"in {group.name}", group.name, group.weights)
    return _scheme(QUANTISED, name, quant.quark[-1] if quant.quark else quant)


def _ignored(quant: Config) -> list[str]:
    """The modules that are left unquantised. GPTQ lists them as keys of `dynamic` that start with `-:`."""
    patterns = quant["dynamic"] if isinstance(quant.get("dynamic"), dict) else ()
    skipped = [f"re:{pattern[2:]}" for pattern in patterns if pattern.startswith("-:")]
    return skipped + [
        name for key in IGNORE_KEYS for name in as_list(quant.get(key)) if isinstance(name, str)
    ]


def _read_lists(
    quant: QuantConfig, ignored: list[str], default: Scheme
) -> tuple[list[tuple[Names, Scheme]], Scheme]:
    """The config's lists of modules with the scheme of each, and the scheme of modules in no list."""
    lists = defaultdict(list, {PLAIN_SCHEME: ignored})
    for name, override in quant.extra_config.items():
        keys, is_pattern = quant.overridden(override), re.search(r"[*+\\[(|]", name)
        label = QUANTISED if keys.bits == quant.bits else f"in {keys.bits} bits"
        lists[_scheme(label, keys.name or "", keys)].append(f"re:.*{name}" if is_pattern else name)
    if quant.quantized_layers:
        default = PLAIN_SCHEME
        for name, layer in quant.quantized_layers.items():
            lists[_scheme(f"in {layer.quant_algo}", layer.quant_algo, layer)].append(name)
    elif quant.config_groups:
        for group in quant.config_groups.values():
            lists[_scheme(f"in {group.name}", group.name, group.weights)] += group.targets
        default = next((scheme for scheme, names in lists.items() if "Linear" in names), PLAIN_SCHEME)
    elif quant.moe_quant_algo or quant.extra_config:  # The experts may differ from the other weights.
        default = _scheme(QUANTISED, quant.name or quant.quant_method, quant)
    if len(lists) > MAX_FORMATS:
        raise Unreadable(f"the config has more than {MAX_FORMATS} formats")
    return [(Names(names), scheme) for scheme, names in lists.items()], default


def _scheme(label: str, name: str, keys: Format) -> Scheme:
    """`name` is a format such as `nvfp4` or `w4a8`, and `keys` the part of the config that has its sizes."""
    if name == UNQUANTIZED:
        return PLAIN_SCHEME
    width = re.search(r"(?:fp|int|w)(\d{1,2})", name)
    fixed = next((size for word, size in FIXED_GROUPS.items() if word in name), None)
    blocks = "_pb_" in name or bool(keys.block and not fixed)
    group = fixed or max([1, *(keys.block or keys.group_size)])
    scale_bits = 0 if blocks or group == 1 else 8 if fixed else 16  # A block's one scale is negligible.
    return Scheme(label, int(width[1]) + scale_bits / group if width else None, group, blocks)


def spellings(module: str) -> set[str]:
    """A module's published name, and the names that it may have in transformers."""
    parts = module.split(".")
    moved = [RENAMED.get(part, part) for part in parts]
    return {module, ".".join(moved), ".".join([*parts[:-1], moved[-1]])}


def unprefixed(name: str) -> str:
    return re.sub(r"^((language_)?model\.)+", "", name)
