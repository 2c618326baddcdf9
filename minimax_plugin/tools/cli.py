"""The `minimax-plugin` command line. Each command imports what it needs only when it runs."""

import argparse
import contextlib
import importlib.metadata
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ..config_file import ConfigError
from ..engines import switch
from . import signals
from .errors import CannotRun

SUITES = ("router", "decode", "prefill", "topk")
ENGINES = ("vllm", "sglang", "transformers")


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 when a check failed, and 2 when the command could not run."""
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

    tiny = command("tiny", _tiny, "Write a small seeded checkpoint in the published format.")
    tiny.add_argument("family", choices=("m2", "m3"), type=str.lower)
    tiny.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    tiny.add_argument("--seed", type=_at_least(0), default=0)
    tiny.add_argument("--index-heads", type=int, choices=(1, 2, 4), help="M3 only; the default is 4")

    smoke = command("smoke", _smoke, "Start a server with the plugin on, check its answers, and stop it.")
    smoke.epilog = "Arguments after -- go to the engine."
    smoke.add_argument(
        "--engine", choices=ENGINES, help="default: vllm if it and a GPU are here, else transformers"
    )
    smoke.add_argument(
        "--model", default="m3", help="m2 or m3 (the default) for a tiny one, or a checkpoint folder"
    )
    switch.add_flag(smoke)
    smoke.add_argument("--timeout", type=_at_least(1), default=900, metavar="SECONDS", help="to get ready")

    bench = command("bench", _bench, "Time the kernels beside every peer that is installed.")
    bench.add_argument(
        "suites", nargs="*", type=_suite, metavar="SUITE", help=f"{', '.join(SUITES)}; default: all"
    )
    bench.add_argument(
        "--only", action="append", default=[], metavar="LABEL", help="one shape, such as 'M2 64'"
    )
    bench.add_argument("--json", action="store_true", help="print the results as JSON")
    return parser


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


def _tiny(args: argparse.Namespace) -> int:
    if args.family == "m2" and args.index_heads:
        raise CannotRun("M2 has no indexer, so --index-heads does not apply")
    from .tiny import write_tiny

    write_tiny(args.family, args.folder, seed=args.seed, index_heads=args.index_heads or 4)
    print(f"Wrote the tiny {args.family.upper()} to {args.folder}")
    return 0


def _smoke(args: argparse.Namespace) -> int:
    from .smoke import smoke

    plugin = str(switch.from_arguments(args) or switch.Choice())
    return smoke(args.engine, args.model, plugin, args.timeout, args.engine_flags)


def _bench(args: argparse.Namespace) -> int:
    from .bench import bench, contenders, table

    with contextlib.redirect_stdout(sys.stderr):  # Peers log as they load.
        results = bench(list(dict.fromkeys(args.suites or SUITES)), args.only)
    print(json.dumps(results, indent=2) if args.json else table.render(results))
    return 0 if all(contenders.OURS in row["microseconds"] for row in results["rows"]) else 1
