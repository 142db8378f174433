"""The compiled code on disk is only renewed when its own directory changes."""

import ast
from pathlib import Path

import softsense

ROOT = Path(softsense.__file__).parent


def test_compiled_functions_use_nothing_from_another_directory():
    kernel_count, violations = 0, []
    for path in ROOT.rglob("*.py"):
        if "@compiled" not in (source := path.read_text("utf-8")):
            continue
        statements, foreign = ast.parse(source).body, set()
        for node in statements:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("softsense."):
                module_path = ROOT.parent.joinpath(*node.module.split("."))
                if path.parent != (
                    module_path if module_path.is_dir() else module_path.parent
                ) and module_path not in (
                    ROOT / "utils" / "arrays",
                    ROOT / "utils" / "jit",
                ):
                    foreign |= {alias.asname or alias.name for alias in node.names}
        for node in statements:
            if isinstance(node, ast.FunctionDef) and "compiled" in map(ast.unparse, node.decorator_list):
                used = {
                    child.id for line in node.body for child in ast.walk(line) if isinstance(child, ast.Name)
                }
                kernel_count += 1
                violations += [(path.name, node.name, name) for name in used & foreign]
    assert kernel_count
    assert not violations
