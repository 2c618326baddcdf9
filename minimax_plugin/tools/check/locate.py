"""From a folder, a file or a name on Hugging Face to a config file on this machine."""

import contextlib
import re
from pathlib import Path

from ...checkpoint.config import MODELOPT_FILE, config_path
from ...checkpoint.values import printable
from ..errors import CannotRun, first_line

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)")
RELEASES = ("M2", "M2.1", "M2.5", "M2.7", "M3", "M3-MXFP8", "M3.1-Flash")
SHORT_NAMES = {
    name.lower(): f"MiniMaxAI/MiniMax-{release}"
    for release in RELEASES
    for name in (f"MiniMax-{release}", release)
    if name not in ("M2", "M3")  # These are just as likely the name of a missing folder.
}


def locate(path: str) -> Path:
    local = Path(path)
    path = SHORT_NAMES.get(path.lower(), path)
    if local.exists() or not HUB_NAME.fullmatch(path):
        return config_path(local)
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    try:
        file = Path(hf_hub_download(path, "config.json"))
    except Exception as error:  # The hub's errors, and those of whichever HTTP library it uses.
        raise CannotRun(
            f"{path}: no such folder, and Hugging Face gave no config ({printable(first_line(error))})"
        ) from None
    with contextlib.suppress(Exception):  # Few checkpoints have it. It is saved beside the config.
        hf_hub_download(path, MODELOPT_FILE)
    return file
