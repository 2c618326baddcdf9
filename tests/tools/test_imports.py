"""Which modules import which, read from the source. An import inside a function counts too."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

import minimax_plugin

ROOT = Path(minimax_plugin.__file__).parent


def imports(folder):
    """For each module in the folder, the names that it imports."""
    found = {}
    for file in folder.rglob("*.py"):
        *package, name = file.relative_to(ROOT.parent).with_suffix("").parts
        names = found[".".join([*package, name])] = set()
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                names.update(each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), ".".join(package))
                names.update([source, *(f"{source}.{each.name}" for each in node.names)])
    return found


@pytest.mark.parametrize("tool", ["compare", "smoke"])
def test_there_is_no_import_cycle(tool):
    order = list(graphlib.TopologicalSorter(imports(ROOT / "tools" / tool)).static_order())
    main, command = (order.index(f"minimax_plugin.tools.{tool}.{name}") for name in ("main", "command"))
    assert main < command


def test_only_the_tools_need_scipy_and_the_openai_client():
    """vLLM does not install SciPy, so a server must start without it."""
    users = [
        module
        for module, names in imports(ROOT).items()
        if {"scipy", "openai"} & {name.partition(".")[0] for name in names}
    ]
    assert {module.split(".")[1] for module in users} == {"tools"}
