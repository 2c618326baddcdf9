"""Status files: each worker writes its table where asked, so that a tool can see that the plugin ran."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import psutil

STATUS_VARIABLE = "MINIMAX_PLUGIN_STATUS_DIR"


def write_status(name: str, status: dict[str, Any]) -> None:
    if folder := os.environ.get(STATUS_VARIABLE):
        Path(folder).mkdir(parents=True, exist_ok=True)
        file = Path(folder) / f"{os.uname().nodename}-{os.getpid()}-{name}.json"
        process = {"machine": _machine(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        draft = file.with_suffix(".part")
        draft.write_text(json.dumps({**status, "process": process}, indent=2))
        draft.replace(file)


def living_workers(folder: Path) -> list[dict[str, Any]]:
    """The status files in a folder, less those of workers that are known to have ended."""
    workers = []
    for file in sorted(folder.glob("*.json")):
        # Someone else's file has another shape, or is no JSON at all.
        with contextlib.suppress(OSError, ValueError, RecursionError, LookupError, TypeError):
            status = json.loads(file.read_text())
            whole = all({"part", "runs", "detail"} <= set(row) for row in status["parts"])
            if whole and not _has_ended(status["process"]):
                workers.append(status)
    return workers


def _machine() -> str:
    """Where a process id means the same. Containers on one host may share its name."""
    namespace = Path("/proc/self/ns/pid")
    return f"{os.uname().nodename} {namespace.readlink() if namespace.exists() else ''}"


def _has_ended(process: dict[str, Any]) -> bool:
    if process["machine"] != _machine():
        return False
    try:
        found = psutil.Process(process["pid"])
        return found.status() == psutil.STATUS_ZOMBIE or abs(found.create_time() - process["started"]) > 2
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False
