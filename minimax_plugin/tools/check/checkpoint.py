"""A checkpoint as `check` reads it: its config, its name, and the header of any weights beside it."""

import re
import warnings
from dataclasses import dataclass
from functools import cached_property

from ...checkpoint.config import Config, ModelSettings, quant_config_of, read_config, text_keys
from ...checkpoint.values import as_int
from ...common.limits import HEAD_DIM
from ...swiglu import SwigluConflictWarning
from .locate import locate
from .schemes import EXPERTS, Schemes
from .weights import Header, read_header

FLASH = "MiniMax-M3.1-Flash"
SHARED_EXPERT = "block_sparse_moe.shared_experts.down_proj"
DENSE_MLP = "mlp.down_proj"
O_PROJ = "self_attn.o_proj"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Config
    text: Config
    """The language model's keys."""
    settings: ModelSettings
    header: Header
    conflicts: list[str]
    """Values that the quant and model configs give differently."""

    @property
    def quant(self) -> Config:
        return quant_config_of(self.config) or {}

    @property
    def method(self) -> str | None:
        return self.settings.quantization.method if self.settings.quantization else None

    @property
    def formats(self) -> set[str]:
        """The formats of the routed experts."""
        return set(self.settings.quantization.experts.split("+")) if self.settings.quantization else set()

    @property
    def has_flash_format(self) -> bool:
        """M3.1-Flash's format: MXFP8, except for the routed experts, which are NVFP4."""
        return self.settings.family == "m3" and self.method == "mxfp8" and self.formats == {"nvfp4"}

    @cached_property
    def schemes(self) -> Schemes:
        return Schemes(self.quant, self.settings)

    def count(self, key: str) -> int | None:
        """A size of the language model, if the config has a valid one."""
        try:
            return as_int(key, self.text.get(key), 1)
        except ValueError:
            return None

    def widths(self, layer: int) -> dict[str, int]:
        """For each matrix of a layer, the dimension that is not the hidden size. An MLP is listed once."""
        routing, indexer, count = self.settings.routing, self.settings.indexer, self.count
        dim, width = count("head_dim") or HEAD_DIM, count("intermediate_size") or 0
        queries, keys = (dim * (count(f"num_{kind}_heads") or 0) for kind in ("attention", "key_value"))
        found = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        found[O_PROJ] = queries
        if indexer and layer in indexer.layers:
            found["self_attn.index_q_proj"] = indexer.heads * indexer.dim
            found["self_attn.index_k_proj"] = indexer.dim
        if layer in routing.layers:
            found[EXPERTS] = width
            found[SHARED_EXPERT] = routing.shared_experts * (count("shared_intermediate_size") or width)
        else:
            found[DENSE_MLP] = count("dense_intermediate_size") or width
        return {module: columns for module, columns in found.items() if columns}


def read_checkpoint(path: str) -> Checkpoint:
    file = locate(path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SwigluConflictWarning)
        config, settings = read_config(file)
    name = _name(settings, f"{config.get('_name_or_path')} {file.absolute()}")
    header = read_header(file.parent) if file.name == "config.json" else Header()
    conflicts = [str(each.message) for each in caught]
    return Checkpoint(name, config, text_keys(config), settings, header, conflicts)


def _name(settings: ModelSettings, called: str) -> str:
    """M3.1-Flash has an indexer in its dense layers too. Only a name tells M2's releases apart."""
    if settings.family == "m3":
        indexed = len(settings.indexer.layers) if settings.indexer else 0
        return FLASH if indexed == settings.layers > len(settings.routing.layers) else "MiniMax-M3"
    minors = re.findall(r"(?<![a-z\d])m2[._]([157])(?!\d)", called.lower())
    return f"MiniMax-M2.{minors[-1]}" if minors else "MiniMax-M2"
