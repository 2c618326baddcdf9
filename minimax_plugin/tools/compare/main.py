"""Run `compare`: measure the drift and the timings, print them, and choose the exit code."""

import argparse
import json
import sys
from dataclasses import asdict
from typing import Any

from ..arguments import read_key
from ..errors import CannotRun, reason
from ..plots import check_plot_path
from ..terminal import one_line
from . import drift, latency, prompts, samples, text
from .prompt_file import read_prompts
from .sides import Sides, connect

EXIT_CODES = {"passed": 0, "failed": 1, "unjudged": 2}


def main(args: argparse.Namespace) -> int:
    results: dict[str, Any] = {
        "verdict": "unjudged",
        "error": None,
        "notes": [],
        "drift": [],
        "timings": [],
        "samples": [],
    }
    try:
        _compare(args, results)
    except BaseException as error:
        expected = isinstance(error, CannotRun | OSError)
        results["error"] = reason(error) if expected else "it was stopped"
        if results["verdict"] == "passed":  # A pass needs the whole run. A failure stands, whatever follows.
            results["verdict"] = "unjudged"
        if not expected or results["verdict"] != "failed":
            raise
        print(f"minimax-plugin compare: {results['error']}", file=sys.stderr)
    finally:  # Print what was measured, even after an error.
        if shown := json.dumps(results, indent=2) if args.json else text.render(results):
            print(shown, flush=True)
    return EXIT_CODES[results["verdict"]]


def _say(line: str) -> None:
    print(one_line(line), file=sys.stderr, flush=True)


def _compare(args: argparse.Namespace, results: dict[str, Any]) -> None:
    if args.plot:
        check_plot_path(args.plot)
    users_prompts = args.prompts and read_prompts(args.prompts)
    shared_key = read_key(args.api_key_env)
    keys = [
        read_key(args.stock_api_key_env, "--stock-api-key-env") or shared_key,
        read_key(args.plugin_api_key_env, "--plugin-api-key-env") or shared_key,
    ]
    sides = connect((args.stock, args.plugin), keys, args.model, args.answer_timeout)
    results["notes"] = list(map(one_line, sides.notes()))
    for side in sides:
        _say(f"Asking {side} for {side.model}")
    chosen = []
    for prompt in (
        prompts.counted(sides, users_prompts) if users_prompts else prompts.built_in(sides, args.longest)
    ):
        chosen.append(prompt)
        _say(f"  {prompt.name}: {prompt.tokens:,} tokens")

    rows, taken = _measure_drift(sides, chosen, args.concurrency)
    if sides.plugin.gauges.conclusive and not sides.plugin.gauges.parts:
        evidence = f"the /metrics of {sides.plugin} show that the plugin runs no part there"
        rows.append(drift.Row("plugin ran", "unjudged", one_line(evidence)))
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


def _measure_drift(
    sides: Sides, chosen: list[prompts.Prompt], concurrency: int
) -> tuple[list[drift.Row], list[samples.Sample]]:
    taken: list[samples.Sample] = []
    try:
        if why := samples.why_unsupported(sides.stock) or samples.why_unsupported(sides.plugin):
            _say(f"Only the timings follow: {why}")
            return [drift.Row("all", "unjudged", one_line(why))], taken
        wanted = samples.repeated_to_minimum(chosen)
        _say(f"Comparing the log-probabilities of {len(wanted)} continuations")
        for sample in samples.sample(sides, wanted, concurrency):
            taken.append(sample)
            _say(f"  [{len(taken)}/{len(wanted)}] after {sample.prompt_tokens:,} tokens")
    except samples.NotFinite as error:
        verdict = "failed" if error.side is sides.plugin else "unjudged"
        return [drift.Row("all", verdict, one_line(str(error)))], taken
    return list(drift.rows(taken)), taken
