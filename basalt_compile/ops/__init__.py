"""The primitives, a file per family, and the functions composed from them. All of them take and return nodes.

Importing this package declares every primitive, so that `graph.node.OPS` is complete.
"""

import importlib
import pkgutil

from basalt_compile.graph.node import OPS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

BUILT_IN = frozenset(OPS.values())  # users may declare more
