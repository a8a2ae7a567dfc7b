"""No package of nq uses a name with a leading underscore that only another package defines."""

import ast
from collections import defaultdict

from tests.support import ROOT

# Attributes of named tuples and of Numba's dispatcher, whose names nq may also define.
EXTERNAL_NAMES = {"_asdict", "_fields", "_make", "_replace", "_cache"}


def get_defined_name(node):
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Name(id=name, ctx=ast.Store()):
            return name
        case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
            return name
    return None


def find_foreign_private_names(root):
    """Return "path:line name" for each import or attribute that another directory defines.

    Attributes are matched by name, since the type of their object is not known.
    """
    defining_packages, uses = defaultdict(set), []
    for path in sorted(root.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if name := get_defined_name(node):
                defining_packages[name].add(path.parent)
            elif isinstance(node, ast.Attribute | ast.alias):
                name = node.name if isinstance(node, ast.alias) else node.attr
                uses.append((path, node.lineno, name))
    return [
        f"{path.relative_to(root).as_posix()}:{line} {name}"
        for path, line, name in uses
        if name.startswith("_") and not name.endswith("__") and name not in EXTERNAL_NAMES
        if name in defining_packages and path.parent not in defining_packages[name]
    ]


def test_no_package_uses_private_names_of_another():
    assert find_foreign_private_names(ROOT / "nq") == []


def test_foreign_private_imports_and_attributes_are_detected(tmp_path):
    sources = {
        "owner": "def _build(self):\n    self._state = 0\n",
        "user": "from owner.module import _build\nvalue._state\nvalue._asdict()\n",
    }
    for package, source in sources.items():
        (tmp_path / package).mkdir()
        (tmp_path / package / "module.py").write_text(source)
    expected = ["user/module.py:1 _build", "user/module.py:2 _state"]
    assert find_foreign_private_names(tmp_path) == expected
