"""The sequence of `tune`: check the arguments, time each part, and add the findings to the GPU's file."""

import contextlib
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from tabulate import tabulate

from ... import tuning
from ...checkpoint.config_file import ConfigError
from ...common.card import card_of
from ...kernels.common.device import Gpu, describe
from ...tuning import schema
from ...tuning.schema import FORMAT_VERSION, Measured, TunedFile
from ..bench.problems import FP8
from ..check import ranks, stacks, takeover
from ..check.checkpoint import Checkpoint, read_checkpoint
from ..check.gpus import gpu_named
from ..errors import CannotRun, require
from ..terminal import one_line
from . import experts, parts
from .session import Session

HEADINGS = ("timed", "choice", "the engine's time over ours")


def tune(model: str, engine: str, tp: int, ep: int) -> tuple[str, bool]:
    """Returns what to print, and whether every part was timed. Progress goes to stderr."""
    checkpoint, (stack,) = read_checkpoint(model), stacks.candidates(engine, gpu="hopper", tp=tp, ep=ep)
    for problem in (*ranks.heads(checkpoint, tp), *ranks.experts(checkpoint, stack)):
        raise CannotRun(f"{problem[0]}. {problem[1]}")
    require(engine, engine)
    name, gpu = _this_gpu()
    with contextlib.suppress(CannotRun):  # On a model that `check` does not know, every part is timed.
        stack = stack._replace(gpu=gpu_named(name).architecture)
    path = tuning.folder() / schema.file_name(name)
    _earlier(path, name)  # These three raise now, and not after minutes of timing.
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()

    session = Session(engine, checkpoint.settings.family, gpu.tiles)
    for part, step in _steps(session, checkpoint, stack, gpu).items():
        session.attempt(part, step)
    rows = [list(map(one_line, row)) for row in session.rows]
    table = tabulate(rows, HEADINGS, disable_numparse=True)
    if not session.found:
        raise CannotRun("no part could be timed, so nothing was written", table.splitlines())

    versions = {each: version(each) for each in (engine, "triton", "minimax-plugin")}
    how = f"By `tune` for {checkpoint.name}, with --tp {tp} --ep {ep}."
    measured = {f"{engine} {session.family}": Measured(how=how, versions=versions)}
    found = {"format_version": FORMAT_VERSION, "gpu": name, "measured": measured, **session.found}
    schema.write(_earlier(path, name).updated(TunedFile.model_validate(found)), path)
    return f"{table}\nWrote {one_line(str(path))}. A server reads it when it starts.", session.complete


def _this_gpu() -> tuple[str, Gpu]:
    if not torch.cuda.is_available() or torch.version.hip:
        raise CannotRun("it needs an NVIDIA GPU, and none is visible")
    device = torch.device("cuda", torch.cuda.current_device())
    return card_of(device).name, describe(device)


def _earlier(path: Path, gpu: str) -> TunedFile:
    """Its entries for other engines, models and formats are kept."""
    try:
        return schema.read(path) if path.exists() else TunedFile(format_version=FORMAT_VERSION, gpu=gpu)
    except ConfigError as error:
        raise CannotRun(f"{error}. Remove that file, or set {tuning.FOLDER_VARIABLE}.") from None


def _steps(
    session: Session, checkpoint: Checkpoint, stack: stacks.Stack, gpu: Gpu
) -> dict[str, Callable[[], None]]:
    steps: dict[str, Callable[[], None]] = {}
    if isinstance(setup := experts.setup_for(checkpoint, stack.engine, stack.tp, stack.ep), str):
        steps["experts"] = partial(session.unsupported, "experts", setup)
    else:
        steps["experts"] = partial(experts.tune, session, setup, "cuda")
    steps |= {"router": partial(parts.router, session), "gate": partial(parts.gate, session)}
    indexer = checkpoint.settings.indexer
    if indexer and takeover.has_own_indexer(checkpoint, stack, indexer):
        for part in ("indexer", "attention"):
            steps[part] = partial(session.unsupported, part, "it has its own kernel for this GPU")
    elif indexer:
        kernels = ([torch.bfloat16, FP8] if gpu.has_fp8 else [torch.bfloat16], not gpu.takes_sm90)
        steps["indexer"] = partial(parts.indexer, session, max(1, indexer.heads // stack.tp), *kernels)
        steps["attention"] = partial(parts.attention, session, takeover.group(checkpoint, stack), *kernels)
    return steps
