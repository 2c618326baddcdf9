"""`minimax-plugin selftest`: every kernel against its torch reference, with no engine or model."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .errors import CannotRun, first_line

if TYPE_CHECKING:
    import torch

    from ..ops.selftest import SelfTest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if all passed, 1 if a kernel failed, 2 if it could not run."
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    from ..engines.core.status import stack

    device = _device()
    warnings.filterwarnings("ignore", category=RuntimeWarning)  # Triton's interpreter warns of every NaN.
    found, results = stack(), []
    if not args.json:
        versions = (
            f"minimax_plugin {found['plugin_version']}, torch {found['torch']}, Triton {found['triton']}"
        )
        print(f"{versions}, on {found['gpu'] or 'no GPU: the kernels run in the interpreter'}", flush=True)
    for part, test in _tests(device):
        result = {"part": part, "case": str(test), **test.run().summary()}
        results.append(result)
        line = "{verdict}  {part:<9}  {seconds:5.1f} s  {case}: {detail}".format_map(result)
        print(line.removesuffix(": "), file=sys.stderr if args.json else sys.stdout, flush=True)
    failed = sum(result["verdict"] == "failed" for result in results)
    if args.json:
        print(json.dumps({**found, "passed": not failed, "tests": results}, indent=2))
    else:
        print(f"{len(results) - failed} passed, {failed} failed")
    return 1 if failed else 0


def _device() -> "torch.device":
    try:
        import torch

        if not torch.cuda.is_available():
            os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when first imported.
        from triton import knobs

        device = torch.device("cpu" if knobs.runtime.interpret else "cuda")
        return torch.zeros(1, device=device).device
    except (ImportError, RuntimeError) as error:
        raise CannotRun(f"torch and Triton cannot run here: {first_line(error)}") from None


def _tests(device: "torch.device") -> Iterator[tuple[str, "SelfTest"]]:
    """Tests at M2's and M3's shapes, in each engine's layout. The slow interpreter gets smaller ones."""
    import torch

    from ..common.layout import Layout
    from ..common.limits import BLOCK_SIZE, HEAD_DIM, SCORING_FUNCS
    from ..common.settings import Routing, Selection
    from ..ops import selftest
    from ..swiglu import SwigluParams

    on_gpu, bf16, fp16 = device.type == "cuda", torch.bfloat16, torch.float16
    has_fp8 = not on_gpu or torch.cuda.get_device_capability(device) >= (8, 9)
    fp8 = torch.float8_e4m3fn if has_fp8 else bf16
    slots: dict[str, Any] = {"layout": Layout.HEAD_MAJOR, "slot_table": True, "length_dtypes": (torch.int64,)}

    m2, m3 = (
        Routing(8, "sigmoid", True, 1.0, 0, 1.0, torch.int32),
        Routing(4, "sigmoid", True, 2.0, 1, 1.0, torch.int32),
    )
    yield "router", selftest.Route(device, m2, 256, padding=True)
    yield "router", selftest.Route(device, m3, 128, real_rows=torch.int64)
    for scoring_func in SCORING_FUNCS:
        routing = m2._replace(scoring_func=scoring_func, renormalize=False, ids_dtype=torch.int64)
        yield "router", selftest.Route(device, routing, 100, bias=None, logits=bf16)

    for routing, experts, width, weights in ((m2, 256, 3072, torch.float32), (m3, 128, 6144, bf16)):
        choice = selftest.Route(device, routing, experts if on_gpu else 16, padding=True)
        yield "gate", selftest.GateRoute(device, choice, width if on_gpu else 256, bf16, weights, logits=True)

    yield "swiglu", selftest.SwigluOai(device, bf16, interleaved=False)
    yield "swiglu", selftest.SwigluOai(device, torch.float32, interleaved=True)

    oai = SwigluParams(1.702, 1, 2)  # A low clamp, so that the test's inputs reach it.
    yield "experts", selftest.FusedExperts(device, "fp8_block", "gate_up", bf16)
    yield "experts", selftest.FusedExperts(device, "plain", "interleaved_32", bf16, oai)
    for weight_format in ("mxfp8", "nvfp4"):
        yield "experts", selftest.FusedExperts(device, weight_format, "humming", bf16, oai)
        yield "experts", selftest.FusedExperts(device, weight_format, "gate_up", fp16, oai)

    for heads, query, cache, options in (
        (1, bf16, bf16, {}),
        (4 if on_gpu else 2, fp8, fp8, {}),
        (1, bf16, fp8, slots),
    ):
        blocks = Selection(16, 0, 1)
        yield (
            "indexer",
            selftest.SelectBlocks(device, blocks, heads, HEAD_DIM, query, cache, 2**20, **options),
        )

    for query, cache, kv_heads, options in ((bf16, bf16, 1, {}), (fp16, fp8 if has_fp8 else fp16, 2, slots)):
        pages = torch.empty(2, kv_heads, BLOCK_SIZE, 2 * HEAD_DIM, dtype=cache, device=device).chunk(2, 3)
        if options:
            pages = (pages[0].new_empty(2, BLOCK_SIZE, kv_heads, HEAD_DIM).transpose(1, 2),) * 2
        group = top_k = 16 if on_gpu else 4
        yield (
            "attention",
            selftest.SparseAttention.like(pages[0], pages[1], group * kv_heads, top_k, query, **options),
        )

    for k, dtype in ((16, fp16), (2048 if on_gpu else 128, torch.float32), (512 if on_gpu else 100, bf16)):
        yield "topk", selftest.TopK(device, k, dtype)
