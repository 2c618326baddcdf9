"""The `minimax-plugin` command line. Each command imports what it needs only when it runs."""

import argparse
import contextlib
import importlib.metadata
import io
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from ..checkpoint.config_file import ConfigError
from . import check, secrets, selftest, signals, tune
from .arguments import at_least
from .compare import command as compare
from .errors import CannotRun, reason
from .plots import check_plot_path
from .smoke import command as smoke
from .terminal import one_line

KERNEL_SUITES = ("router", "decode", "prefill", "topk")
SUITES = (*KERNEL_SUITES, "attention", "gate", "experts", "host", "serve")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(one_line(message))


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 when a check failed, and 2 when the command could not run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may not cover a server's text.
    argv = list(sys.argv[1:] if argv is None else argv)
    secrets.remember({}, argv)
    split = argv.index("--") if argv[:1] in (["smoke"], ["bench"]) and "--" in argv else len(argv)
    args = _parser().parse_args(argv[:split])
    args.engine_flags = argv[split + 1 :]
    try:
        with signals.unwinding():
            return int(args.run(args))
    except (CannotRun, ConfigError, OSError) as error:
        print(f"minimax-plugin {args.command}: {reason(error)}", file=sys.stderr)
        return 2
    except signals.Stopped as stop:
        print(f"minimax-plugin {args.command}: {stop}", file=sys.stderr)
        return stop.exit_code


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="minimax-plugin", description="Tools for serving MiniMax-M2 and M3.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("minimax-plugin"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int], text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        sub.set_defaults(run=run)
        return sub

    check.add_arguments(
        command("check", check.run, "Show what a checkpoint asks for, and the traps in serving it.")
    )

    selftest.add_arguments(
        command("selftest", selftest.run, "Test every kernel against its torch reference, on this machine.")
    )

    tiny = command("tiny", _tiny, "Write a small seeded checkpoint in the published format.")
    tiny.add_argument("family", choices=("m2", "m3"), type=str.lower)
    tiny.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    tiny.add_argument("--seed", type=at_least(0), default=0)
    tiny.add_argument("--index-heads", type=int, choices=(1, 2, 4), help="M3 only; the default is 4")
    tiny.add_argument(
        "--experts",
        choices=("bf16", "fp8", "int4", "fp8_block", "mxfp8", "nvfp4"),
        type=str.lower,
        default="bf16",
        help="their format",
    )

    smoke.add_arguments(
        command("smoke", smoke.run, "Check a server's answers: one that it starts, or one at a URL.")
    )
    compare.add_arguments(
        command("compare", compare.run, "Compare a server with the plugin to a stock one: drift and speed.")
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
        "--only",
        action="append",
        default=[],
        metavar="LABEL",
        help="one shape, such as 'M2 64', or a label up to a comma, such as 'vLLM M2, fp8_block TP4'",
    )
    bench.add_argument(
        "--backend",
        action="append",
        default=[],
        metavar="NAME",
        help="for experts: only this one, which is ours, default, or the engine's name for another",
    )
    bench.add_argument(
        "--starts", type=at_least(1), metavar="N", help="for serve: how often each server starts; default: 2"
    )
    bench.epilog = "For serve, flags after -- go to the engine."
    bench.add_argument(
        "--turns",
        type=Path,
        metavar="FILE",
        help="a lock file: processes that share it warm the experts up side by side, and are timed in turn",
    )
    bench.add_argument("--json", action="store_true", help="print the results as JSON")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="draw them into a new .png, .svg or .pdf")
    bench.add_argument(
        "--compare", type=Path, metavar="FILE", help="compare them with results saved from --json"
    )

    tune.add_arguments(
        command("tune", _tune, "Time our kernels beside the engine's on this GPU, and store which to use.")
    )
    return parser


def _suite(text: str) -> str:
    if text not in SUITES:
        raise argparse.ArgumentTypeError(f"unknown suite {text!r}; the suites are {', '.join(SUITES)}")
    return text


def _tiny(args: argparse.Namespace) -> int:
    if args.family == "m2" and args.index_heads:
        raise CannotRun("M2 has no indexer, so --index-heads does not apply")
    from .tiny import write_tiny

    write_tiny(
        args.family, args.folder, seed=args.seed, index_heads=args.index_heads or 4, experts=args.experts
    )
    print(f"Wrote the tiny {args.family.upper()} to {args.folder}")
    return 0


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The engines print while they are imported, and their C++ code writes to the file descriptor."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _tune(args: argparse.Namespace) -> int:
    with _stdout_to_stderr():
        from .tune.main import tune

        text, complete = tune(args.model, args.engine, args.tp, args.ep)
    print(text)
    return 0 if complete else 1


def _bench(args: argparse.Namespace) -> int:
    if args.plot:
        check_plot_path(args.plot)
    from .bench import Options, Results, bench, is_complete, stored, table

    earlier = stored.read(args.compare) if args.compare else None
    backends, starts = args.backend or Options.backends, args.starts or Options.starts
    options = Options(args.only, backends, starts, tuple(args.engine_flags))
    results: Results = {}
    try:
        with _stdout_to_stderr():
            bench(list(dict.fromkeys(args.suites or KERNEL_SUITES)), options, results, args.turns)
    finally:  # A run can take an hour, so its finished rows are printed even if it is stopped.
        if results:
            if earlier:
                results["compared"] = stored.compare(results, earlier)
            print(json.dumps(results, indent=2) if args.json else table.render(results), flush=True)
    if args.plot:
        from .bench.plot import plot

        plot(results, args.plot)
    return 0 if is_complete(results) else 1
