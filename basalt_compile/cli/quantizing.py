"""`basalt quantize`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from basalt_compile import quantizing, saving
from basalt_compile.cli import arrays, models
from basalt_compile.cli.reading import Reading
from basalt_compile.errors import ParameterError
from basalt_compile.frontend.function import Function
from basalt_compile.frontend.graph import Graph
from basalt_compile.frontend.tensor import derived
from basalt_compile.ops import effects
from basalt_compile.quantizing.formats import FORMATS

OTHER_FORMATS = (".onnx", ".pt2", ".tflite", ".npy", ".npz", *arrays.TABLE_SUFFIXES)


def _graph_of(function: Function) -> Graph:
    """A function's graph, which also makes the function's updates."""
    graph, outputs = function.graph, function.graph._output_nodes
    for variable, value in function._specification.updates.items():
        outputs = tuple(effects.with_update(y, variable, value) for y in outputs)
    return Graph(graph.inputs, graph._packaged([derived(y) for y in outputs]))


def quantize(
    model: models.Model,
    output: Annotated[Path, typer.Argument(metavar="OUTPUT", help="The file to write, in Basalt's saved format.")],
    calibration: arrays.Files = None,
    weights: Annotated[str, typer.Option(help=f"One of {', '.join(FORMATS)}.")] = "int8",
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A layer to leave as it is; * matches any text.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(help="How many rows of the inputs to take at a time.")] = None,
    dim: models.Dims = None,
    constant: models.Constants = None,
    method: models.Method = None,
    *,
    reading: Reading,
) -> None:
    """Make a model's weights narrow and, given typical inputs, its activations int8."""
    if weights not in FORMATS:
        raise typer.BadParameter(f"--weights takes one of {', '.join(FORMATS)}, not {weights!r}")
    if output.suffix.lower() in OTHER_FORMATS:
        raise typer.BadParameter(f"OUTPUT is written in Basalt's own format, so it cannot be {output.name!r}")
    function = models.load(model, reading, dim, method, constant=constant)
    if output.exists() and output.samefile(model):
        raise ParameterError(f"{output} is the model itself, whose precision would be lost: write another file")
    if function.training or function.optimizer is not None:
        raise ParameterError(f"{model} is a training step: save the graph that predicts, and quantise that")
    data = tuple(arrays.from_files(function, calibration, reading)) if calibration else None
    graph = quantizing.quantize(_graph_of(function), data, weights=weights, exclude=exclude, batch_size=batch_size)
    saving.save(output, graph)
    print(f"{graph.report}\nWrote {output}.")
