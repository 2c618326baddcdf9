"""Status files: each worker can write its table as JSON, so that a tool can see that the plugin ran."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
from pathlib import Path
from typing import Any

import psutil

STATUS_VARIABLE = "MINIMAX_PLUGIN_STATUS_DIR"


def stack() -> dict[str, Any]:
    """This process's rank, GPU and library versions."""
    import torch
    from torch import distributed

    return {
        "plugin_version": importlib.metadata.version("minimax-plugin"),
        "rank": distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0,
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
        "torch": str(torch.__version__),
        "triton": importlib.util.find_spec("triton") and importlib.import_module("triton").__version__,
    }


def worker_name() -> str:
    return f"{os.uname().nodename}-{os.getpid()}"


def status_file(name: str) -> Path:
    return Path(os.environ[STATUS_VARIABLE]) / f"{worker_name()}-{name}.json"


def write_status(name: str, status: dict[str, Any]) -> None:
    file = status_file(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    process = {"machine": _machine(), "pid": os.getpid(), "started": psutil.Process().create_time()}
    file.with_suffix(".part").write_text(json.dumps({**status, "process": process}, indent=2))
    file.with_suffix(".part").replace(file)


def living_workers(folder: Path) -> list[dict[str, Any]]:
    """The status files in a folder, except those of workers that are known to have ended."""
    return [status for _, status, ended in _read(folder) if not ended]


def files_of_absent_workers(folder: Path) -> list[Path]:
    """The status files of workers that have ended, or whose process cannot be seen from this container."""
    return [
        file for file, status, ended in _read(folder) if ended or status["process"]["machine"] != _machine()
    ]


def _read(folder: Path) -> list[tuple[Path, dict[str, Any], bool]]:
    workers = []
    for file in sorted(folder.glob("*.json")):
        # Someone else's file has another shape, or is no JSON at all.
        with contextlib.suppress(OSError, ValueError, RecursionError, LookupError, TypeError):
            status = json.loads(file.read_text())
            if all({"part", "runs", "detail"} <= set(row) for row in status["parts"]):
                workers.append((file, status, _has_ended(status["process"])))
    return workers


def _machine() -> str:
    """The scope of a process id: the host and the PID namespace, since containers may share a host name."""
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
