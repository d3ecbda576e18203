"""Kernels that stand alone: those that move data by indices, and those that ready another kernel's operand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from basalt_compile.codegen import spelling
from basalt_compile.codegen.kernel import SCALAR_WORK, Loop, Plan, Site
from basalt_compile.codegen.statements import sweeps
from basalt_compile.graph import dtypes, shapes, sizes
from basalt_compile.graph.layout import Layout
from basalt_compile.graph.node import Node, Op
from basalt_compile.graph.sizes import Size
from basalt_compile.ops import arithmetic, indexing, lowered, windows

Planner = Callable[[Site, Node], Plan]
PLANNERS: dict[Op, Planner] = {}


def planner(op: Op) -> Callable[[Planner], Planner]:
    """Declare how a standalone primitive becomes a kernel."""
    return lambda function: PLANNERS.setdefault(op, function)


def common_values(site: Site, node: Node) -> dict[str, Any]:
    """What every standalone template is given: the element type, the result's pointer and the operands'."""
    operands = [site.start_of(access) for access in site.group.members[0].operands]
    return {"type": spelling.c_type(node.dtype), "out": site.pointer(node, written=True), "operands": operands}


def _around_axis(node: Node) -> tuple[Size, Size, Size]:
    shape, axis = node.inputs[0].shape, node.attrs["axis"]
    return sizes.product(shape[:axis]), shape[axis], sizes.product(shape[axis + 1 :])


def _axis_values(site: Site, node: Node) -> dict[str, Any]:
    _, length, inner = _around_axis(node)
    return common_values(site, node) | {"length": site.size(length), "inner": site.size(inner)}


@planner(indexing.GATHER)
def _gather(site: Site, node: Node) -> Plan:
    (outer, _, inner), count = _around_axis(node), node.inputs[1].count
    nest = site.nest({"outer": outer, "item": count}, 4 * (sizes.estimate(inner) + SCALAR_WORK))
    values = _axis_values(site, node) | {"nest": nest, "count": site.size(count)}
    return Plan("gather", values, nest.tasks, outer * count * (inner + SCALAR_WORK) * 4)


@planner(indexing.SCATTER)
def _scatter(site: Site, node: Node) -> Plan:
    # Tasks share out the columns, never the indices, so that updates to one place keep their order.
    (outer, length, inner), count = _around_axis(node), node.inputs[1].count
    column_work = count * SCALAR_WORK + length * 4
    nest = site.nest({"outer": outer, "strip": sizes.ceil_divide(inner, 64)}, 64 * sizes.estimate(column_work))
    combine = indexing.COMBINERS[node.attrs["combine"]]
    combined = spelling.element(combine, node.dtype, ["to[c]", "from[c]"]) if combine else "from[c]"
    values = _axis_values(site, node) | {"nest": nest, "count": site.size(count), "combined": combined}
    return Plan("scatter", values, nest.tasks, outer * inner * column_work)


@planner(indexing.CUMSUM)
def _cumsum(site: Site, node: Node) -> Plan:
    outer, length, inner = _around_axis(node)
    wide = spelling.accumulating(node.dtype)
    nest = site.nest({"outer": outer, "column": inner}, 4 * SCALAR_WORK * sizes.estimate(length))
    added = spelling.element(arithmetic.add, wide, ["total", "term"])
    values = _axis_values(site, node) | {"nest": nest, "wide": spelling.c_type(wide), "added": added}
    return Plan("cumsum", values, nest.tasks, node.count * 4 * SCALAR_WORK, node.count)


@planner(indexing.RANK)
def _rank(site: Site, node: Node) -> Plan:
    (x,) = node.inputs
    rows, row_work = sizes.product(x.shape[:-1]), (x.shape[-1] + node.shape[-1] * 16) * 8 * SCALAR_WORK
    nest = site.nest({"row": rows}, sizes.estimate(row_work))
    name = f"rank_{x.dtype.name}_{'descending' if node.attrs['descending'] else 'ascending'}"
    order = {"type": spelling.c_type(x.dtype), "real": x.dtype.kind == "f", "descending": node.attrs["descending"]}
    lengths = {"length": site.size(x.shape[-1]), "count": site.size(node.shape[-1])}
    values = common_values(site, node) | lengths | {"nest": nest, "function": name}
    return Plan("rank", values, nest.tasks, rows * row_work, helpers={name: Plan("heap", order, 0, 0)})


@planner(lowered.PACK)
def _pack(site: Site, node: Node) -> Plan:
    layout, batch, width = site.group.members[0].operands[0].layout, node.attrs["batch"], node.attrs["width"]
    stack, depth = layout.select(range(batch)), layout.select(range(batch, len(layout.shape) - 1))
    method = "elements"
    if node.dtype == dtypes.FLOAT32:
        method = "rows" if layout.strides[-1] == 1 else "transposes" if depth.coalesced().strides == (1,) else method
    work = 4 if method == "rows" else SCALAR_WORK
    bands = sizes.ceil_divide(depth.count, site.target.lanes)
    inner = [("band", bands), ("panel", node.shape[batch])]  # in the order in which the operand lies
    axes = {"matrix": stack.count, **dict(reversed(inner) if method == "transposes" else inner)}
    nest = site.nest(axes, site.target.lanes * width * work)
    start = [*site.size.terms("matrix", stack), ("panel", layout.strides[-1] * width)]
    spelled = {
        "panels": node.shape[batch],
        "depth": depth.count,
        "columns": layout.shape[-1],
        "step": layout.strides[-1],
    }
    values = common_values(site, node) | {name: site.size(size) for name, size in spelled.items()}
    values |= {"nest": nest, "method": method, "width": width, "start": site.size.index(start)}
    values |= {"at_depth": site.size.index(site.size.terms("k", depth))}
    return Plan("pack", values, nest.tasks, node.count * work)


@planner(windows.OVERLAP_ADD)
def _overlap_add(site: Site, node: Node) -> Plan:
    (x,) = node.inputs
    spread = node.attrs["window"].over(Layout.dense(node.shape))
    loops = [Loop(f"i{axis}", "0", site.size(x.shape[axis])) for axis in range(1, x.rank - 1)]
    indices = ["task", *(loop.index for loop in loops)]
    values = common_values(site, node) | {
        "loops": loops,
        "to": site.size.index(zip(indices, spread.strides, strict=False)),
        "source": site.size.index(zip(indices, Layout.dense(x.shape).strides, strict=False)),
        "item": site.size(spread.strides[0]),
        "channels": site.size(x.shape[-1]),
        "added": spelling.element(arithmetic.add, node.dtype, ["to[c]", "from[c]"]),
    }
    return Plan("overlap_add", values, node.shape[0], x.count * 4, x.count)


@planner(lowered.TO_WINOGRAD)
@planner(lowered.FROM_WINOGRAD)
def _winograd(site: Site, node: Node) -> Plan:
    inward, side = node.op is lowered.TO_WINOGRAD, node.attrs["side"]
    image, places = (node.inputs[0], node) if inward else (node, node.inputs[0])
    axes, channels = dict(zip(("item", "y", "x"), places.shape[1:4], strict=True)), places.shape[4]
    (item, row, pixel, _), (plane, *tiles, _) = shapes.dense_strides(image.shape), shapes.dense_strides(places.shape)

    def walk(strides: Sequence[Size], down: Size, across: Size) -> dict[str, Any]:
        start = site.size.index(zip(axes, strides, strict=True))
        return {
            "start": start,
            "down": lambda i: site.size.index([("j", across)], i * down),
            "across": lambda j: site.size.index([("i", down)], j * across),
        }

    walks = [walk((item, row * side, pixel * side), row, pixel), walk(tiles, plane * (side + 2), plane)]
    matrix = lowered.WINOGRAD[side].input if inward else lowered.WINOGRAD[side].output
    nest = site.nest(axes, sizes.estimate(channels * places.shape[0] * SCALAR_WORK))
    values = common_values(site, node) | dict(zip(("source", "result"), walks if inward else walks[::-1], strict=True))
    values["rows"] = [[(j, spelling.literal(x, node.dtype)) for j, x in enumerate(line) if x] for line in matrix]
    values["parts"] = [(sweep, sweep) for sweep in sweeps(channels, site.target.lanes)]
    values |= {"nest": nest, "span": side + 2, "channels": site.size(channels)}
    return Plan("winograd", values, nest.tasks, places.count * SCALAR_WORK, places.count * 8)


def plan_fill(site: Site) -> Plan:
    """The kernel that writes an assembly's constant pieces, such as the border of a padded tensor."""
    node, fills = site.group.members[0].node, []
    leading = site.axes_of_parts(node.shape)  # in a chain, a task is one index along these
    line, digits = sizes.product(node.shape[leading:]), site.size.digits("task", node.shape[:leading])
    for member in site.group.members:
        assert member.region is not None
        region, value, tests = member.region, member.reads[0].source.attrs["data"].array, []
        for digit, size, extent, stride in zip(digits, node.shape, region.shape, region.strides, strict=False):
            first, offset = region.offset // stride, region.offset % stride
            region = Layout(region.shape, region.strides, offset)
            tests += [f"{digit} >= {site.size(first)}"] * (first != 0)
            tests += [f"{digit} < {site.size(first + extent)}"] * (first + extent != size)
        region = region.select(range(leading, len(region.shape))).coalesced()
        if region.strides[-1:] != (1,):
            region = Layout((*region.shape, 1), (*region.strides, 1), region.offset)
        loops = [Loop(f"i{axis}", "0", site.size(size)) for axis, size in enumerate(region.shape[:-1])]
        terms = [("task", line)] * bool(leading) + [*zip((loop.index for loop in loops), region.strides, strict=False)]
        start, length = site.size.index(terms, region.offset), site.size(region.shape[-1])
        text = spelling.literal(value, node.dtype) if any(value.tobytes()) else ""
        fills.append({"test": " && ".join(tests), "loops": loops, "start": start, "length": length, "value": text})
    values = {"out": site.pointer(node, written=True), "type": spelling.c_type(node.dtype), "fills": fills}
    return Plan("fill", values, site.parts, sum(member.count for member in site.group.members) * 2)
