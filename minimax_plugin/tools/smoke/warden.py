"""Finds the processes of a tree. Run as a script, it ends them if the command that started them dies.

That command holds the other end of its input, which closes even under SIGKILL.
"""

import contextlib
import os
import sys
from collections.abc import Container

import psutil

OWNER_VARIABLE = "MINIMAX_PLUGIN_SERVER_ID"
GRACE_SECONDS = 3


def members(tree_id: str, session: int | None, seen: Container[psutil.Process] = ()) -> list[psutil.Process]:
    """Ours by descent, by session or by environment: engines daemonise, and overwrite their environ."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.status() != psutil.STATUS_ZOMBIE and (
                process in seen
                or os.getsid(process.pid) == session
                or process.environ().get(OWNER_VARIABLE) == tree_id
            ):
                found.append(process)
    return found


def _end(tree_id: str, session: int | None) -> None:
    seen: set[psutil.Process] = set()
    for stop in (psutil.Process.terminate, psutil.Process.kill, psutil.Process.kill):
        for process in members(tree_id, session, seen):
            with contextlib.suppress(psutil.Error):
                seen.update([process, *process.children(recursive=True)])
        for process in seen:
            with contextlib.suppress(psutil.Error):
                stop(process)
        psutil.wait_procs(seen, GRACE_SECONDS)


if __name__ == "__main__":
    root = sys.stdin.read()
    _end(sys.argv[1], int(root) if root else None)
