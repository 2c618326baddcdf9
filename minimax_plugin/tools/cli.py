"""The `minimax-plugin` command line. Each command imports what it needs only when it runs."""

import argparse
import contextlib
import importlib.metadata
import io
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ..config_file import ConfigError
from ..engines.core import options
from . import signals
from .errors import CannotRun, require

KERNEL_SUITES = ("router", "decode", "prefill", "topk")
SUITES = (*KERNEL_SUITES, "attention", "gate", "host", "serve")
ENGINES = ("vllm", "sglang", "transformers")


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 when a check failed, and 2 when the command could not run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A server may say anything, in any locale.
    argv = list(sys.argv[1:] if argv is None else argv)
    split = argv.index("--") if argv[:1] == ["smoke"] and "--" in argv else len(argv)
    args = _parser().parse_args(argv[:split])
    args.engine_flags = argv[split + 1 :]
    try:
        with signals.unwinding():
            return int(args.run(args))
    except (CannotRun, ConfigError, OSError) as error:
        print(f"minimax-plugin {args.command}: {error}", file=sys.stderr)
        return 2
    except signals.Stopped as stop:
        print(f"minimax-plugin {args.command}: {stop}", file=sys.stderr)
        return stop.exit_code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="minimax-plugin", description="Tools for serving MiniMax-M2 and M3."
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("minimax-plugin"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int], text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        sub.set_defaults(run=run)
        return sub

    check = command("check", _check, "Show what a checkpoint asks for, and the traps in serving it.")
    check.epilog = "Exits with 0 if it can be served, 1 if it would be served wrongly, 2 if it is unreadable."
    check.add_argument("path", metavar="PATH", help="a folder, a config file or a name on Hugging Face")
    check.add_argument("--engine", choices=ENGINES[:2], type=str.lower, help="default: either will do")
    check.add_argument("--tp", type=_at_least(1), default=1, metavar="N", help="tensor-parallel ranks")
    check.add_argument("--json", action="store_true", help="print the findings as JSON")

    tiny = command("tiny", _tiny, "Write a small seeded checkpoint in the published format.")
    tiny.add_argument("family", choices=("m2", "m3"), type=str.lower)
    tiny.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    tiny.add_argument("--seed", type=_at_least(0), default=0)
    tiny.add_argument("--index-heads", type=int, choices=(1, 2, 4), help="M3 only; the default is 4")
    tiny.add_argument(
        "--experts", choices=("bf16", "fp8", "int4"), type=str.lower, default="bf16", help="their format"
    )

    _smoke_arguments(
        command("smoke", _smoke, "Check a server's answers: one that it starts, or one at a URL.")
    )

    bench = command(
        "bench", _bench, "Time the kernels, the adapters or whole servers beside the engines' own."
    )
    bench.add_argument(
        "suites",
        nargs="*",
        type=_suite,
        metavar="SUITE",
        help=f"{', '.join(SUITES)}; default: the first four",
    )
    bench.add_argument(
        "--only", action="append", default=[], metavar="LABEL", help="one shape, such as 'M2 64'"
    )
    bench.add_argument("--json", action="store_true", help="print the results as JSON")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="draw them into a new .png, .svg or .pdf")
    bench.add_argument(
        "--compare", type=Path, metavar="FILE", help="set them beside results saved from --json"
    )
    return parser


def _smoke_arguments(smoke: argparse.ArgumentParser) -> None:
    smoke.epilog = (
        "Arguments after -- go to the engine. Exits with 1 if a check failed, 2 if it could not run."
    )
    count = _at_least(1)
    add = smoke.add_argument
    add("recipe", nargs="?", metavar="RECIPE", help="a file, or a name from --list; default: the tiny M3")
    add("--list", action="store_true", help="show the recipes that come with the package")
    add("--model", help="m2, m3 or a folder; with a recipe, its replacement; with --url, the served name")
    add("--context", type=count, metavar="TOKENS", help="if the server does not state it")
    add("--untrained", action="store_true", help="skip the checks that need a trained model")
    add("--answer-timeout", type=count, default=180, metavar="SECONDS", help="of silence; default: 180")
    add("--json", action="store_true", help="print the results as JSON")
    add = smoke.add_argument_group("starting a server").add_argument
    add("--engine", choices=ENGINES, type=str.lower, help="default: vllm with a GPU, else transformers")
    add("--timeout", type=count, metavar="SECONDS", help="to get ready; default: the recipe's, or 900")
    add("--head", metavar="ADDRESS", help="the first node, for a recipe with several")
    add("--node-rank", type=_at_least(0), default=0, metavar="N", help="this node's number, from 0")
    add("--dry-run", action="store_true", help="print the command and start nothing")
    options.add_flag(smoke)
    add = smoke.add_argument_group("a server that is already up").add_argument
    add("--url", help="such as http://127.0.0.1:8000; a key goes in OPENAI_API_KEY")
    add("--status-dir", metavar="DIR", help="where its workers wrote their status")


def _suite(text: str) -> str:
    if text not in SUITES:
        raise argparse.ArgumentTypeError(f"unknown suite {text!r}; the suites are {', '.join(SUITES)}")
    return text


def _at_least(low: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < low:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {low}, got {text!r}")
        return int(text)

    return whole_number


def _check(args: argparse.Namespace) -> int:
    from .check import check, text

    findings, servers = check(args.path, args.engine, args.tp)
    print(json.dumps(findings, indent=2) if args.json else text.render(findings, servers))
    return 0 if servers else 1


def _tiny(args: argparse.Namespace) -> int:
    if args.family == "m2" and args.index_heads:
        raise CannotRun("M2 has no indexer, so --index-heads does not apply")
    from .tiny import write_tiny

    write_tiny(
        args.family, args.folder, seed=args.seed, index_heads=args.index_heads or 4, experts=args.experts
    )
    print(f"Wrote the tiny {args.family.upper()} to {args.folder}")
    return 0


def _smoke(args: argparse.Namespace) -> int:
    from .smoke.command import run

    return run(args)


def _bench(args: argparse.Namespace) -> int:
    if args.plot:
        _require_room_for_plot(args.plot)
    from .bench import bench, is_complete, stored, table

    earlier = stored.read(args.compare) if args.compare else None
    with contextlib.redirect_stdout(sys.stderr):  # Peers log as they load.
        results = bench(list(dict.fromkeys(args.suites or KERNEL_SUITES)), args.only)
    if earlier:
        results["compared"] = stored.compare(results, earlier)
    print(json.dumps(results, indent=2) if args.json else table.render(results), flush=True)
    if args.plot:
        from .bench.plot import plot

        plot(results, args.plot)
    return 0 if is_complete(results) else 1


def _require_room_for_plot(file: Path) -> None:
    """Before minutes of timing, not after."""
    require("matplotlib", "plot")
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CannotRun(f"--plot takes a .png, .svg or .pdf file, got {file}")
    if file.exists() or not file.parent.is_dir():
        raise CannotRun(f"{file} exists; name a new file" if file.exists() else f"{file.parent} is no folder")
