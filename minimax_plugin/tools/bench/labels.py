"""What `--only` selects. A label such as "vLLM M2, fp8_block TP4, 8K, skewed" may be cut at any comma."""

from collections.abc import Sequence

from ..errors import CannotRun

SEPARATOR = ", "


def is_chosen(label: str, only: Sequence[str]) -> bool:
    return not only or any(f"{label}{SEPARATOR}".startswith(f"{each}{SEPARATOR}") for each in only)


def check_known(only: Sequence[str], labels: Sequence[str]) -> None:
    """The error lists the choices at the first comma where a label goes wrong."""
    for asked in only:
        parts, fitting = asked.split(SEPARATOR), labels
        for depth in range(1, len(parts) + 1):
            choices = dict.fromkeys(SEPARATOR.join(label.split(SEPARATOR)[:depth]) for label in fitting)
            fitting = [label for label in fitting if is_chosen(label, [SEPARATOR.join(parts[:depth])])]
            if not fitting:
                raise CannotRun(f"no shape is labelled {asked!r}. The labels are: {'; '.join(choices)}")
