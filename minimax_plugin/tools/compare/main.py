"""From the arguments of `compare` to its results, and from its verdict to an exit code."""

import argparse
import json
import sys
from dataclasses import asdict
from typing import Any

from ..arguments import require_room_for_plot
from ..errors import CannotRun, reason
from ..terminal import one_line
from . import drift, latency, prompts, samples, text
from .prompt_file import read_prompts
from .sides import reach

EXIT_CODES = {"passed": 0, "failed": 1, "unjudged": 2}


def main(args: argparse.Namespace) -> int:
    results: dict[str, Any] = {
        "verdict": "unjudged",
        "error": None,
        "drift": [],
        "timings": [],
        "samples": [],
    }
    try:
        _compare(args, results)
    except (CannotRun, OSError) as error:
        results["error"] = reason(error)
        raise
    except BaseException:
        results["error"] = "it was stopped"
        raise
    finally:  # What has been measured is shown, whatever came after.
        if shown := json.dumps(results, indent=2) if args.json else text.render(results):
            print(shown, flush=True)
    return EXIT_CODES[results["verdict"]]


def _say(line: str) -> None:
    print(one_line(line), file=sys.stderr, flush=True)


def _compare(args: argparse.Namespace, results: dict[str, Any]) -> None:
    if args.plot:
        require_room_for_plot(args.plot)
    own = args.prompts and read_prompts(args.prompts)
    sides = reach((args.stock, args.plugin), args.model, args.answer_timeout)
    for side in sides:
        _say(f"Asking {side} for {side.model}")
    chosen = []
    for prompt in prompts.counted(sides, own) if own else prompts.built_in(sides, args.longest):
        chosen.append(prompt)
        _say(f"  {prompt.name}: {prompt.tokens:,} tokens")

    taken: list[samples.Sample] = []
    if lack := samples.lack(sides.stock) or samples.lack(sides.plugin):
        rows = [drift.Row("all", "unjudged", one_line(lack))]
        _say(f"Only the timings follow: {lack}")
    else:
        wanted = samples.enough(chosen)
        _say(f"Comparing the log-probabilities of {len(wanted)} continuations")
        for sample in samples.sample(sides, wanted, args.concurrency):
            taken.append(sample)
            _say(f"  [{len(taken)}/{len(wanted)}] after {sample.prompt_tokens:,} tokens")
        rows = list(drift.rows(taken))
    results["drift"], results["samples"] = [row._asdict() for row in rows], list(map(asdict, taken))
    results["verdict"] = drift.verdict(rows)

    workloads, fields = latency.workloads(chosen, args.concurrency), latency.shared_fields(sides)
    _say(f"Timing {args.rounds} rounds of each workload")
    for number, workload in enumerate(workloads, 1):
        _say(f"  [{number}/{len(workloads)}] {workload}")
        results["timings"] += latency.rows(sides, workload, args.rounds, fields)
    if args.plot:
        from .plot import plot

        plot(results, args.plot)
