"""How a `quantization_config` says that each module is quantised."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pydantic_core import SchemaError, SchemaValidator, core_schema

from ...checkpoint.config import Config, ModelSettings
from ...checkpoint.quantization import scheme_format
from ...checkpoint.values import as_int, lookup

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
"""The module of a layer that stands for its routed experts."""
FIXED_GROUPS = {"nvfp4": 16, "mxfp": 32, "_pb_": 128}
"""Formats whose name settles the group size. ModelOpt writes `pb` for per block."""


class Scheme(NamedTuple):
    label: str
    """As messages show it."""
    bits: float | None
    """For one weight, with its share of the scales. `None` for an unknown format."""
    group: int = 1
    """How many neighbouring input columns share a scale. 1 if a row can be split anywhere."""
    blocks: bool = False
    """Whether the config calls the groups blocks."""


PLAIN, QUANTISED = "unquantised", "quantised"
UNQUANTISED = Scheme(PLAIN, 16)


class Unreadable(Exception):
    """The config's lists of modules cannot be judged."""


class Names:
    """A config's list of modules: names, parts of names, globs, and patterns after `re:`."""

    def __init__(self, entries: Iterable[object]) -> None:
        texts = {str(entry).strip() for entry in entries}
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
        self._experts = _experts_scheme(quant, settings)
        self._known: dict[str, Scheme] = {}
        try:
            self._lists, self._default = _read_lists(quant, self._experts)
        except Unreadable as error:
            self._lists, self._default, self.unreadable = [], self._experts, str(error)
        # A config may target the experts by their class, which no name here would match.
        modules = [f"layers.{layer}.{EXPERTS}" for layer in settings.routing.layers[:MAX_LAYERS]]
        self._experts_are_listed = any(self._listed(module) not in (None, UNQUANTISED) for module in modules)

    def of(self, layer: int, module: str) -> Scheme:
        """Layers from `MAX_LAYERS` on are taken to be like the last one before."""
        name = f"layers.{min(layer, MAX_LAYERS - 1)}.{module}"
        if name not in self._known:
            unlisted_experts = ".experts." in name and not self._experts_are_listed
            self._known[name] = self._listed(name) or (self._experts if unlisted_experts else self._default)
        return self._known[name]

    def _listed(self, module: str) -> Scheme | None:
        return next((scheme for names, scheme in self._lists if module in names), None)


def _experts_scheme(quant: Config, settings: ModelSettings) -> Scheme:
    if settings.quantization is None or settings.quantization.experts == "unquantized":
        return UNQUANTISED
    name = settings.quantization.experts
    for group in _section(quant, "config_groups").values():
        if scheme_format(group) in name.split("+"):
            return _group_scheme(group)
    return _scheme(QUANTISED, name, lookup(quant.get("global_quant_config"), "weight") or quant)


def _read_lists(quant: Config, experts: Scheme) -> tuple[list[tuple[Names, Scheme]], Scheme]:
    """The config's lists of modules with the scheme of each, and the scheme of modules in no list."""
    lists: dict[Scheme, list[object]] = defaultdict(list)
    for key in IGNORE_KEYS:
        lists[UNQUANTISED] += _as_list(quant.get(key))
    gptq_skips = (name[2:] for name in _section(quant, "dynamic") if name.startswith("-:"))
    lists[UNQUANTISED] += [f"re:{pattern}" for pattern in gptq_skips]
    for name, overrides in _section(quant, "extra_config").items():  # auto-round
        lists[_auto_round_scheme(quant, overrides)].append(_as_entry(name))
    if layers := _section(quant, "quantized_layers"):  # ModelOpt's mixed precision
        default = UNQUANTISED
        for name, layer in layers.items():
            algorithm = str(lookup(layer, "quant_algo")).lower()
            lists[_scheme(f"in {algorithm}", algorithm, layer)].append(name)
    elif groups := _section(quant, "config_groups"):  # compressed-tensors
        targets = [(_group_scheme(group), _as_list(lookup(group, "targets"))) for group in groups.values()]
        for scheme, names in targets:
            lists[scheme] += names
        default = next((scheme for scheme, names in targets if "Linear" in names), UNQUANTISED)
    elif quant.get("moe_quant_algo"):  # M3.1-Flash, whose quant_method describes all but the routed experts.
        default = _scheme(QUANTISED, str(quant.get("quant_method")).lower(), quant)
    else:
        default = _auto_round_scheme(quant, {}) if quant.get("extra_config") else experts
    if len(lists) > MAX_FORMATS:
        raise Unreadable(f"the config has more than {MAX_FORMATS} formats")
    return [(Names(names), scheme) for scheme, names in lists.items()], default


def _group_scheme(group: object) -> Scheme:
    name = scheme_format(group)
    return UNQUANTISED if name == "unquantized" else _scheme(f"in {name}", name, lookup(group, "weights"))


def _auto_round_scheme(quant: Config, overrides: object) -> Scheme:
    keys = {**quant, **overrides} if isinstance(overrides, Mapping) else quant
    bits = _size(keys.get("bits")) or _size(quant.get("bits")) or 0
    label = QUANTISED if bits == _size(quant.get("bits")) else f"in {bits} bits"
    return UNQUANTISED if bits >= 16 else _scheme(label, f"int{bits}", keys)


def _scheme(label: str, name: str, keys: object) -> Scheme:
    """`name` is a format such as `nvfp4` or `w4a8`, and `keys` the part of the config that has its sizes."""
    width = re.search(r"(?:fp|int|w)(\d{1,2})", name)
    fixed = next((size for word, size in FIXED_GROUPS.items() if word in name), None)
    block = _as_list(lookup(keys, "weight_block_size") or lookup(keys, "block_structure"))
    side = (
        fixed
        if "_pb_" in name
        else None
        if fixed
        else max((_size(each) or 1 for each in block), default=None)
    )
    group = side or fixed or _size(lookup(keys, "group_size")) or _size(lookup(keys, "q_group_size")) or 1
    scale_bits = 0 if side or group == 1 else 8 if fixed else 16  # A block's one scale is negligible.
    return Scheme(label, int(width[1]) + scale_bits / group if width else None, group, bool(side))


def _size(value: object) -> int | None:
    """`None` for anything but a positive whole number, such as the -1 that means one scale a row."""
    try:
        return as_int("size", value, 1)
    except ValueError:
        return None


def spellings(module: str) -> set[str]:
    parts = module.split(".")
    moved = [RENAMED.get(part, part) for part in parts]
    return {module, ".".join(moved), ".".join([*parts[:-1], moved[-1]])}


def unprefixed(name: str) -> str:
    return re.sub(r"^((language_)?model\.)+", "", name)


def _as_entry(name: str) -> str:
    return f"re:.*{name}" if re.search(r"[*+\\[(|]", name) else name


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _section(quant: Config, key: str) -> Mapping[str, Any]:
    section = quant.get(key)
    return section if isinstance(section, Mapping) else {}
