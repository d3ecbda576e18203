import ast

import networkx as nx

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
