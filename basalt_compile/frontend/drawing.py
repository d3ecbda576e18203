"""A graph for people to look at: as a table, in Graphviz's language, and as SVG."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

from basalt_compile.graph import walk
from basalt_compile.graph.node import Family, Node
from basalt_compile.ops import leaves

MOST_BOXES = 600  # a notebook is slow to show more, and nobody could read them
BOX_WIDTH, BOX_HEIGHT, BOX_LETTERS, GAP = 190, 36, 28, 20
_FILLS = {"input": "#cfe8ff", "output": "#d3f2d3", "parameter": "#ffe9c2", "state": "#f0dcff"}
_OTHER_FILL = "#f2f2f2"


@dataclass(frozen=True)
class Box:
    """A node as it is drawn. `sources` are the positions of earlier boxes."""

    title: str
    detail: str
    fill: str
    sources: tuple[int, ...]


def _printable(name: object) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(name))


def _type_of(node: Node) -> str:
    return _printable(f"{node.dtype}[{', '.join(map(str, node.shape))}]")


def summary(inputs: Sequence[Node], outputs: Mapping[str, Node]) -> str:
    """A table of the inputs, variables and outputs, then the totals."""
    nodes = walk.ordered(outputs.values())
    variables = {node: node.attrs["variable"] for node in nodes if leaves.is_variable(node)}
    rows = [("input", _printable(node.name), _type_of(node), "") for node in inputs]
    for node, variable in variables.items():
        kind = "frozen" if variable.frozen else node.op.name
        rows.append((kind, _printable(node.name or "(unnamed)"), _type_of(node), f"{math.prod(variable.shape):,}"))
    rows += [("output", _printable(name), _type_of(node), "") for name, node in outputs.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["{0:<{4}}  {1:<{5}}  {2:<{6}}  {3:>{7}}".format(*row, *widths).rstrip() for row in rows]

    weights = [variable for node, variable in variables.items() if node.op is leaves.PARAMETER]
    total, frozen = (sum(math.prod(v.shape) for v in some) for some in (weights, [v for v in weights if v.frozen]))
    stored = sum(variable.bytes for variable in variables.values())
    stored += sum(array.nbytes for array in map(leaves.constant_value, nodes) if array is not None)
    counts = collections.Counter(node.op.name for node in nodes if node.inputs and node.op.family is not Family.VIEW)
    operations = ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"
    totals = f"{total:,} parameters ({total - frozen:,} trainable); {stored:,} bytes with states and constants"
    return "\n".join([*lines, "", totals, f"operations: {operations}"])


def boxes(inputs: Sequence[Node], outputs: Mapping[str, Node]) -> list[Box]:
    """The graph's nodes, operands first. A run of views is one box, and a lone number is written where it is used."""
    nodes = walk.ordered([*inputs, *outputs.values()])
    numbers = {
        node: f"{node.attrs['data'].array.item():g}" for node in nodes if node.op is leaves.CONSTANT and not node.rank
    }
    needed = {x for node in nodes if node.op.family is not Family.VIEW for x in node.inputs if x not in numbers}
    needed.update(
        outputs.values(), (x for node in nodes if node.op.family is Family.VIEW for x in node.inputs if x in numbers)
    )
    drawn: list[Box] = []
    places: dict[Node, int] = {}
    for node in nodes:
        if node not in needed and node in numbers:
            continue
        if node not in needed and node.op.family is Family.VIEW:
            places[node] = places[node.inputs[0]]
            continue
        written = [numbers[x] for x in node.inputs if x not in places]
        title = numbers.get(node) or " ".join([_printable(node.name or node.op.name), *written])
        sources = tuple(places[x] for x in node.inputs if x in places)
        places[node] = len(drawn)
        drawn.append(Box(title, _type_of(node), _FILLS.get(node.op.name, _OTHER_FILL), sources))
    ends = [Box(_printable(name), _type_of(node), _FILLS["output"], (places[node],)) for name, node in outputs.items()]
    return drawn + ends


def to_dot(drawn: Sequence[Box]) -> str:
    """The boxes in Graphviz's DOT language."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})  # Graphviz reads entities in any label
    lines = ["digraph {", '  node [shape=box, style="filled,rounded", fontname="monospace"];']
    for place, box in enumerate(drawn):
        label = f"{box.title.translate(escapes)}\\n{box.detail.translate(escapes)}"
        lines.append(f'  n{place} [label="{label}", fillcolor="{box.fill}"];')
        lines += [f"  n{source} -> n{place};" for source in box.sources]
    return "\n".join([*lines, "}\n"])


def _corners(drawn: Sequence[Box]) -> list[tuple[int, int]]:
    """Where each box goes: as low as its readers allow, and as near as it can to the column of one of them."""
    heights, wishes = [0] * len(drawn), [0] * len(drawn)
    for place in reversed(range(len(drawn))):
        for source in drawn[place].sources:
            heights[source] = max(heights[source], heights[place] + 1)
    taken: set[tuple[int, int]] = set()
    for place in sorted(range(len(drawn)), key=lambda place: (heights[place], wishes[place], place)):
        while (heights[place], wishes[place]) in taken:
            wishes[place] += 1
        taken.add((heights[place], wishes[place]))
        for source in drawn[place].sources:
            if heights[source] == heights[place] + 1:
                wishes[source] = wishes[place]
    top = max(heights, default=0)
    return [
        (2 * GAP + column * (BOX_WIDTH + GAP), GAP + (top - height) * (BOX_HEIGHT + GAP))
        for column, height in zip(wishes, heights, strict=True)
    ]


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    child = SubElement(parent, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()})
    child.text = text
    return child


def to_svg(drawn: Sequence[Box]) -> str:
    """The boxes as a picture in which data flows downwards."""
    corners = _corners(drawn)
    width = max((x for x, _ in corners), default=0) + BOX_WIDTH + GAP
    height = max((y for _, y in corners), default=0) + BOX_HEIGHT + GAP
    frame = {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace", **frame})
    wires = _add(svg, "g", fill="none", stroke="#888")
    for box, (x, y) in zip(drawn, corners, strict=True):
        for from_x, from_y in (corners[source] for source in box.sources):
            start, end, below = from_x + BOX_WIDTH // 2, x + BOX_WIDTH // 2, from_y + BOX_HEIGHT
            # A wire that skips rows runs down the gutter to the left of its source, clear of the boxes between.
            gutter = from_x - GAP // 2 - from_y // (BOX_HEIGHT + GAP) % 3 * 3
            detour = f"L{gutter},{below + GAP // 2} V{y - GAP // 2} " if y - below > GAP else ""
            _add(wires, "path", d=f"M{start},{below} {detour}L{end},{y}")
        group = _add(svg, "g", text_anchor="middle", font_size=11, fill="#111")
        _add(group, "title", f"{box.title}: {box.detail}")
        _add(group, "rect", x=x, y=y, width=BOX_WIDTH, height=BOX_HEIGHT, rx=5, fill=box.fill, stroke="#888")
        for line, text in enumerate((box.title, box.detail), 1):
            clipped = text if len(text) <= BOX_LETTERS else text[: BOX_LETTERS - 1] + "…"
            _add(group, "text", clipped, x=x + BOX_WIDTH // 2, y=y + 1 + 14 * line)
    return tostring(svg, encoding="unicode")
