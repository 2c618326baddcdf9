from minimax_plugin.tools.check.findings import findings_for
from minimax_plugin.tools.check.stacks import candidates
from minimax_plugin.tools.tiny import configs

INT4 = {"num_bits": 4, "type": "int"}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MXFP8 = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
FLASH = {"quant": {**MXFP8, "moe_quant_algo": "NVFP4"}, "sparse": {"sparse_attention_freq": [1, 1, 1]}}


def compressed(ignore=(), **scheme):
    groups = {"all": {"targets": ["Linear"], **scheme}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


def problems(findings):
    return "; ".join(trap["problem"] for trap in findings["warnings"])


def m2(**changes):
    return {**configs.m2(), "intermediate_size": 1536, **changes}


def runs(findings):
    return [{name: part["runs"] for name, part in each["parts"].items()} for each in findings["servers"]]


def servers(folder, engine, **flags):
    """The stacks that `check` says can serve it."""
    return findings_for(str(folder), candidates(engine, **flags))["servers"]
