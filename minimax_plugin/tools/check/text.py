"""The findings as text."""

import textwrap
from typing import Any

from ...checkpoint.values import printable
from ...swiglu import SwigluParams
from .stacks import ENGINES

SWIGLU_FIELDS = ("alpha", "beta", "clamp", "source")
VERBS = {"engine": "leaves", "either": "may leave", "plugin": "shares"}


def render(findings: dict[str, Any]) -> str:
    swiglu, quant = findings["swiglu"], findings["quantization"]
    settings = {
        "model": [findings["model"]],
        "routing": _routing(findings["routing"]),
        "swiglu": [str(SwigluParams(*map(swiglu.get, SWIGLU_FIELDS))) if swiglu else "none: plain SiLU"],
        "indexer": _indexer(findings["indexer"]),
        "experts": [f"{quant['experts']} (quant_method {quant['method']})" if quant else "not quantised"],
        "weights": [_weights(findings["memory"])],
        "plugin": [line for server in findings["servers"] for line in _takeover(server)],
    }
    sections = list(settings.items())
    for trap in findings["warnings"]:
        engines = [trap["engine"]] if trap["engine"] else findings["versions"]
        where = " and ".join(ENGINES[engine].name for engine in engines) + _on(trap["gpus"])
        text = printable(f"{where}: {trap['problem']}. {trap['cure']}")
        label = "WRONG" if trap["fatal"] else "warning"
        sections.append((label, textwrap.wrap(text, 91, break_on_hyphens=False, break_long_words=False)))
    lines = [
        f"{'' if i else name:9}{printable(row)}" for name, rows in sections for i, row in enumerate(rows)
    ]
    return "\n".join([*lines, printable(_verdict(findings))])


def _verdict(findings: dict[str, Any]) -> str:
    names = {engine: f"{ENGINES[engine].name} {version}" for engine, version in findings["versions"].items()}
    gpus: dict[str, list[str]] = {}
    for server in findings["servers"]:
        gpus.setdefault(names[server["engine"]], []).append(server["gpu"])
    if not gpus:
        return f"It would be served wrongly, or not at all, by {' and '.join(names.values())}."
    return f"It can be served by {', or by '.join(name + _on(each) for name, each in gpus.items())}."


def _on(gpus: list[str] | None) -> str:
    return f" on {' or '.join(gpus)}" if gpus else ""


def _routing(routing: dict[str, Any]) -> list[str]:
    shared = f", plus {routing['shared_experts']} shared" if routing["shared_experts"] else ""
    bias = {True: " with a bias", False: "", None: ", and the config does not say whether with a bias"}
    scoring = (routing["scoring_func"] or "no scoring_func") + bias[routing["use_bias"]]
    return [
        f"top {routing['top_k']} of {routing['experts']} experts{shared}, in layers {routing['layers']}",
        f"{scoring}; weights renormalised, times {routing['scale']:g}",
    ]


def _indexer(indexer: dict[str, Any] | None) -> list[str]:
    if indexer is None:
        return ["none: dense attention"]
    keys, context = indexer["key_bytes_per_token"]["bf16"], indexer["max_context"]
    whole = f", {keys * context / 2**30:.3g} GiB for {context:,} tokens" if context else ""
    return [
        f"{indexer['heads']} heads of {indexer['dim']} ({indexer['heads_per_rank']} a rank), "
        f"in layers {indexer['layers']}",
        f"top {indexer['top_k']} blocks of {indexer['block_size']} by {indexer['score_type']}, "
        f"of which {indexer['init_blocks']} initial and {indexer['local_blocks']} local are forced",
        f"keys on every rank: {keys:,} bytes a token in bf16{whole}; half that in fp8",
        f"scratch: at most {indexer['scratch_limit_bytes'] // 2**20} MiB a rank",
    ]


def _weights(memory: dict[str, Any] | None) -> str:
    if memory is None:
        return "size unknown, so whether they fit was not checked"
    size = f"about {memory['weight_bytes'] / 2**30:,.1f} GiB"
    if memory["gpus"] > 1:
        size += f", {memory['weight_bytes_per_gpu'] / 2**30:,.1f} on each of {memory['gpus']} GPUs"
    if memory["fits"] is None:
        return f"{size}; name a GPU model in --gpu to see whether they fit"
    verdict = "fit" if memory["fits"] else "do not fit"
    return f"{size}; they {verdict} in a GPU's {memory['gpu_bytes'] / 2**30:g} GiB"


def _takeover(server: dict[str, Any]) -> list[str]:
    parts = server["parts"]
    taken = ", ".join(name for name, part in parts.items() if part["runs"] == "plugin") or "nothing"
    left = [
        f"  {VERBS[part['runs']]} the {name}: {part['reason']}"
        for name, part in parts.items()
        if part["reason"]
    ]
    backend = [f"  the default MoE backend is {server['moe_backend']}"] if server["moe_backend"] else []
    tuned = [f"  the tuned file is {server['tuning']['file']}"]
    tuned += [f"  not used: {problem}"] if (problem := server["tuning"]["problem"]) else []
    title = f"{ENGINES[server['engine']].name} on {server['gpu']}: takes over {taken}"
    return [title, *left, *backend, *tuned]
