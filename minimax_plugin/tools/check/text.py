"""The findings, for people."""

import textwrap
from typing import Any

from ...swiglu import SwigluParams

NAMES = {"vllm": "vLLM", "sglang": "SGLang", None: "Both engines"}


def render(findings: dict[str, Any], servers: list[str]) -> str:
    sections = {
        "routing": _routing(findings["routing"]),
        "swiglu": _swiglu(findings["swiglu"]),
        "indexer": _indexer(findings["indexer"]),
        "experts": [_experts(findings["quantization"])],
        "plugin": _takeover(findings),
    }
    lines = [
        f"{name if not i else '':9}{line}" for name, rows in sections.items() for i, line in enumerate(rows)
    ]
    for trap in findings["warnings"]:
        text = f"{NAMES[trap['engine']]}: {trap['problem']}. {trap['cure']}"
        label = "WRONG" if trap["fatal"] else "warning"
        indents: dict[str, Any] = {"initial_indent": f"{label:9}", "subsequent_indent": " " * 9}
        lines.append(textwrap.fill(text, 100, break_on_hyphens=False, **indents))
    by = " or ".join(NAMES[engine] for engine in servers)
    return "\n".join(
        [*lines, f"It can be served by {by}." if by else "It would be served wrongly, or not at all."]
    )


def _routing(routing: dict[str, Any]) -> list[str]:
    shared = f", plus {routing['shared_experts']} shared" if routing["shared_experts"] else ""
    bias = " with a bias" if routing["use_bias"] else ""
    return [
        f"top {routing['top_k']} of {routing['experts']} experts{shared}, in layers {routing['layers']}",
        f"{routing['scoring_func']}{bias}; weights renormalised, times {routing['scale']:g}",
    ]


def _swiglu(swiglu: dict[str, Any] | None) -> list[str]:
    if swiglu is None:
        return ["none: plain SiLU"]
    return [str(SwigluParams(swiglu["alpha"], swiglu["beta"], swiglu["clamp"], swiglu["source"]))]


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


def _experts(quantization: dict[str, str] | None) -> str:
    if quantization is None:
        return "not quantised"
    return f"{quantization['experts']} (quant_method {quantization['method']})"


def _takeover(findings: dict[str, Any]) -> list[str]:
    parts = {"router": findings["routing"], "swiglu": findings["swiglu"], "indexer": findings["indexer"]}
    taken = [name for name, part in parts.items() if part and part["runs"] == "plugin"]
    left = [
        f"leaves the {name}: {part['reason']}" for name, part in parts.items() if part and part.get("reason")
    ]
    if findings["indexer"]:
        left.append("the attention's takeover depends on the engine, the GPU and the cache's format")
    return [f"takes over {', '.join(taken)}; a worker's start-up table has the last word", *left]
