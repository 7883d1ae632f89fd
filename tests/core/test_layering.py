"""`usd.core` is the lowest layer."""

import ast
from pathlib import Path

import pytest

import usd.core


@pytest.mark.parametrize(
    "path", sorted(Path(usd.core.__file__).parent.glob("*.py")), ids=lambda path: path.name
)
def test_core_imports_higher_layers_only_for_type_checking(path):
    modules = []
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING":
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.ImportFrom):
                modules.append(node.module)
            elif isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
    usd_modules = [module for module in modules if module.split(".")[0] == "usd"]
    assert [module for module in usd_modules if not module.startswith("usd.core")] == []
