"""Find a server's processes. Run as a script, this is a watchdog that stops them if `smoke` itself dies.

The watchdog waits for the end of its stdin. `smoke` holds that pipe, which closes even after SIGKILL.
"""

import contextlib
import os
import sys
from collections.abc import Container

import psutil

OWNER_VARIABLE = "MINIMAX_PLUGIN_SERVER_ID"
GRACE_SECONDS = 3


def members(tree_id: str, session: int | None, seen: Container[psutil.Process] = ()) -> list[psutil.Process]:
    """The tree's living processes: those seen as its children, in its session, or with its id variable.

    No one test is enough, because engines start new sessions and overwrite their environments.
    """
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
