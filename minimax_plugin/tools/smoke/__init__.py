"""Start a real server with the plugin on, ask it, judge the answers, and stop it."""

import shlex
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import openai

from ...config import Family, load_config
from ...engines.report import STATUS_VARIABLE
from ..errors import CannotRun
from .checks import CHECKS, Subject, run_checks
from .launch import choose_engine, launch
from .server import Server, free_port, running

ANSWER_SECONDS = 180


def smoke(engine: str | None, model: str, plugin: str, seconds: float, engine_flags: Sequence[str]) -> int:
    """`model` is `m2` or `m3` for a tiny one, or a checkpoint folder. Returns the exit code."""
    engine, why = choose_engine(engine)
    with tempfile.TemporaryDirectory(prefix="minimax-smoke-") as scratch:
        work = Path(scratch)
        tiny = model in ("m2", "m3")
        folder = work / f"tiny-{model}" if tiny else Path(model).resolve()
        family = _write_tiny(model, folder) if tiny else _family_in(folder)
        where = "transformers' own server on the CPU" if engine == "transformers" else engine
        print(f"Serving {f'the tiny {family.upper()}' if tiny else folder} with {where} ({why}).", flush=True)

        port = free_port()
        plan = launch(engine, family, folder, port, plugin, tiny)
        command = [*plan.command, *engine_flags]
        print(f"  {shlex.join(command)}\nWaiting up to {seconds:g} s for it to be ready.", flush=True)
        environment = {**plan.environment, STATUS_VARIABLE: str(work / "status")}
        with running(command, port, work / "server.log", environment, seconds) as server:
            verdicts = _ask(server, Subject(connect(server), str(folder), plan.context, work / "status"))
    print(f"{verdicts['passed']} passed, {verdicts['failed']} failed, {verdicts['skipped']} skipped")
    return 1 if verdicts["failed"] else 0


def connect(server: Server) -> openai.OpenAI:
    # No proxy and no key of the user's has any business with a server of our own.
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", timeout=ANSWER_SECONDS, max_retries=0, http_client=direct
    )


def _ask(server: Server, subject: Subject) -> Counter[str]:
    verdicts: Counter[str] = Counter()
    width = max(map(len, CHECKS))
    try:
        for result in run_checks(subject):
            print(
                f"  {result.verdict:8}{result.name:{width}} {result.seconds:5.1f} s  {result.detail}",
                flush=True,
            )
            verdicts[result.verdict] += 1
    except openai.APIError as error:
        server.require_alive()
        hung = isinstance(error, openai.APITimeoutError)
        what = f"gave no answer in {ANSWER_SECONDS} s" if hung else f"stopped answering ({error})"
        raise server.failure(f"the server {what}") from None
    server.require_alive()
    return verdicts


def _write_tiny(model: str, folder: Path) -> Family:
    from ..tiny import write_tiny

    family: Family = "m2" if model == "m2" else "m3"
    write_tiny(family, folder)
    return family


def _family_in(folder: Path) -> Family:
    if not folder.is_dir():
        raise CannotRun(f"{folder} is not a folder; the model is m2, m3 or a checkpoint folder")
    return load_config(folder).family
