import ast
import importlib

import networkx as nx

import basalt_compile as bc
from tests.support import ROOT


def _imported(tree):
    """Every dotted name that a module imports, inside functions too, but not only for type checkers."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)):
            yield from _imported(node)


def test_no_modules_import_each_other_in_a_circle():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "basalt_compile").rglob("*.py")
    }
    imports = nx.DiGraph()
    for module, path in paths.items():
        for name in _imported(ast.parse(path.read_text(encoding="utf-8"))):
            source = name if name in paths else name.rpartition(".")[0]
            if source in paths:
                imports.add_edge(module, source)
    assert imports.has_edge("basalt_compile.ops.assembly", "basalt_compile.ops.views")
    assert [group for group in nx.strongly_connected_components(imports) if len(group) > 1] == []


def test_type_checkers_see_the_names_that_programs_get():
    tree = ast.parse((ROOT / "basalt_compile/__init__.py").read_text(encoding="utf-8"))
    block = next(node for node in tree.body if isinstance(node, ast.If))
    homes = {alias.name: line.module for line in block.body for alias in line.names}
    assert sorted(homes) == sorted(bc.__all__)
    assert all(getattr(bc, name) is getattr(importlib.import_module(home), name) for name, home in homes.items())
    assert set(homes) <= set(dir(bc))
    assert not hasattr(bc, "lift")
