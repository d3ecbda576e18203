"""Copying what a kernel cannot read where it lies."""

from __future__ import annotations

from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import assembly, views
from basalt_compile.ops.lowered import UPDATE, Standalone
from basalt_compile.passes.access import Accesses
from basalt_compile.passes.computation import Computation, Options


def insert_copies(computation: Computation, options: Options) -> Computation:
    """Afterwards every view is expressed by strides, and operands are in memory, and dense, where they must be."""
    accesses = Accesses()

    def readable(x: Node, dense: bool) -> Node:
        if x.op is views.BROADCAST and not dense:
            return x.with_inputs([readable(x.inputs[0], dense)])
        access = accesses[x]
        virtual = access.source.op.family is Family.VIRTUAL
        return assembly.copy(x) if virtual or (dense and not access.layout.is_contiguous) else x

    def rule(node: Node) -> Node:
        if node.op.family is Family.VIEW and accesses[node].source is node:
            return node.with_inputs([assembly.copy(node.inputs[0])])
        if node.op.family in (Family.CONTRACTION, Family.STANDALONE):
            leading = node.op.dense if isinstance(node.op, Standalone) else None
            dense = node.inputs[:leading] if node.op.family is Family.STANDALONE else ()
            return node.with_inputs([readable(x, index < len(dense)) for index, x in enumerate(node.inputs)])
        return node

    return computation.rewritten(rule)


def separate_results(computation: Computation, options: Options) -> Computation:
    """Afterwards each output and each update is computed by a kernel, straight into memory that is its alone."""
    accesses, roots = Accesses(), computation.roots
    taken: set[Node] = set()
    for index in range(len(computation.outputs) + len(computation.updates)):
        root = roots[index]
        source = accesses[root].source
        shared = source in taken or (source.op is UPDATE and index < len(computation.outputs))
        if not accesses[root].is_whole or source.op.family in (Family.LEAF, Family.VIRTUAL) or shared:
            source = assembly.copy(root, tag=index)
        taken.add(source)
        roots[index] = source if source.shape == root.shape else views.RESHAPE.make(source, shape=root.shape)
    for index in range(len(roots) - len(computation.found), len(roots)):  # each ends a stage, so it needs a kernel
        roots[index] = assembly.copy(roots[index], tag=index)
    return computation.with_roots(roots)
