"""The user's own prompts, one a line: as they stand in a .txt file, or as JSON in a .jsonl file."""

import json
from pathlib import Path

from ..errors import CannotRun

MAX_BYTES = 16 * 2**20
MAX_PROMPTS = 256


def read_prompts(file: Path) -> dict[str, str]:
    """The prompts, keyed by what messages call them: "line 3 of FILE"."""
    kind = file.suffix.lower()
    if kind not in (".txt", ".jsonl"):
        raise CannotRun(f"--prompts takes a .txt or .jsonl file, with one prompt a line; got {file}")
    if not file.is_file():
        raise CannotRun(f"{file} is not a file")
    if file.stat().st_size > MAX_BYTES:
        raise CannotRun(f"{file}: over {MAX_BYTES // 2**20} MiB, which is the limit for prompts")
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CannotRun(f"{file}: not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise CannotRun(f"{file}: it holds NUL bytes, as UTF-16 does; save it as UTF-8")
    prompts = {}
    for number, line in enumerate(text.split("\n"), 1):
        line = line.removeprefix("\ufeff")  # Files that were joined keep their byte order marks.
        if line.strip():
            name = f"line {number} of {file}"
            prompts[name] = _from_json(line.strip(), name) if kind == ".jsonl" else line
        if len(prompts) > MAX_PROMPTS:
            raise CannotRun(f"{file}: over {MAX_PROMPTS} prompts. For one with line breaks, use .jsonl")
    if not prompts:
        raise CannotRun(f"{file}: it holds no prompt")
    return prompts


def _from_json(line: str, name: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        why = getattr(error, "msg", "too long or too deep")
        raise CannotRun(f"{name} is not one whole JSON value ({why})") from None
    prompt = value.get("prompt") if isinstance(value, dict) else value
    if not isinstance(prompt, str) or not prompt.strip():
        raise CannotRun(f'{name} has no prompt; a line is "some text" or {{"prompt": "some text"}}')
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise CannotRun(f"{name} holds half a character, {prompt[error.start]}") from None
    return prompt
