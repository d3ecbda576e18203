"""Small .tflite files, written with LiteRT's own schema classes, and LiteRT's results for them.

A case is a function that adds operators to a `Builder`. It is built in floats first, which gives each activation's
shape and range, and then in the format that was asked for, much as TensorFlow's converter does it.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from tests.support import needs_module

needs_module("tflite")
flatbuffers = needs_module("flatbuffers")
schema = needs_module("ai_edge_litert.schema_py_generated")
litert = needs_module("ai_edge_litert.interpreter")

INTEGERS = ("int8", "uint8", "int16")
CALLS = 4


@dataclass
class Tensor:
    index: int
    record: object

    @property
    def scale(self):
        return np.array(self.record.quantization.scale) if self.record.quantization else None

    @property
    def coding(self):
        return self.record.quantization and (self.scale[0], self.record.quantization.zeroPoint[0])

    @property
    def dtype(self):
        return next(name for name, code in vars(schema.TensorType).items() if code == self.record.type).lower()


class Builder:
    def __init__(self, format="float32", name="model", seen=None):
        self.format, self.name, self.seen, self.made = format, name, seen, []
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.dtype = format if format in INTEGERS else "float32"
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
        self.feeds, self.graph = [], self.new_subgraph()

    def new_subgraph(self):
        self.model.subgraphs.append(schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[]))
        return self.model.subgraphs[-1]

    def subgraph(self, build, *like):
        """The index of a new subgraph, whose inputs are like these tensors."""
        outer, index, self.graph = self.graph, len(self.model.subgraphs), self.new_subgraph()
        inputs = [self.tensor(x.record.shape, x.dtype, x.coding) for x in like]
        self.graph.inputs, self.graph.outputs = [x.index for x in inputs], [y.index for y in build(*inputs)]
        self.graph = outer
        return index

    def tensor(self, shape, dtype, coding=None, data=None, axis=0, variable=False):
        record = schema.TensorT(shape=list(shape), type=getattr(schema.TensorType, dtype.upper()), isVariable=variable)
        record.name = f"{self.name}/{len(self.graph.tensors)}"
        if coding:
            scale, zero = (np.ravel(each).tolist() for each in np.broadcast_arrays(*coding))
            record.quantization = schema.QuantizationParametersT(scale=scale, zeroPoint=zero, quantizedDimension=axis)
        if data is not None:
            record.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        self.graph.tensors.append(record)
        return Tensor(len(self.graph.tensors) - 1, record)

    def coding(self, low, high, dtype=None):
        if (dtype := dtype or self.dtype) == "int16":
            return max(-low, high, 1e-3) / 32767, 0
        scale = (max(high, 1e-3) - min(low, 0)) / 255
        return (scale, round(-min(low, 0) / scale) + np.iinfo(dtype).min) if dtype in INTEGERS else None

    def stored(self, values, dtype, coding):
        if not coding:
            return np.asarray(values).astype(dtype)
        return np.clip(np.rint(values / coding[0]) + coding[1], np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)

    def input(self, *shape, low=-2.0, high=3.0, dtype=None, free=()):
        coding = self.coding(low, high) if dtype is None else None
        x = self.tensor(shape, dtype or self.dtype, coding)
        x.record.shapeSignature = [-1 if axis in free else size for axis, size in enumerate(shape)]
        values = self.rng.uniform(low, high, (CALLS, *shape))
        self.feeds.append(self.stored(values > 0 if dtype == "bool" else values, x.dtype, coding))
        self.graph.inputs.append(x.index)
        return x

    def integers(self, values):
        return self.tensor(np.shape(values), "int32", data=np.array(values, np.int32))

    def constant(self, values, like=None):
        coding = like.coding if like else self.coding(np.min(values), np.max(values))
        return self.tensor(np.shape(values), self.dtype, coding, self.stored(np.array(values), self.dtype, coding))

    def weights(self, *shape, axis=None, dtype="int8", spread=None):
        """With an axis, each position along it has a scale."""
        values = self.rng.normal(0, spread or 1 / np.sqrt(np.prod(shape) / shape[axis or 0]), shape)
        if self.format == "float16":
            return self.op("DEQUANTIZE", self.tensor(shape, "float16", data=values.astype(np.float16)), shape=shape)
        if self.format in ("float32", "uint8") or dtype == "float32":
            return self.constant(values)
        others = None if axis is None else tuple(set(range(len(shape))) - {axis})
        coding = np.abs(values).max(others, keepdims=True) / np.iinfo(dtype).max, 0
        return self.tensor(shape, dtype, coding, self.stored(values, dtype, coding), axis or 0)

    def bias(self, count, x, weights):
        values = self.rng.normal(0, 0.3, count)
        if self.format not in INTEGERS:
            return self.constant(values)
        dtype, coding = "int64" if self.format == "int16" else "int32", (x.scale * weights.scale, 0)
        return self.tensor([count], dtype, coding, self.stored(values, dtype, coding))

    def add(self, name, inputs, outputs, options=None, intermediates=()):
        """`options` is one of the schema's tables."""
        number = getattr(schema.BuiltinOperator, name)
        code = schema.OperatorCodeT(deprecatedBuiltinCode=min(number, 127), builtinCode=number)
        code.version = 2 if name == "BROADCAST_TO" else 1  # which has no first one
        inputs, outputs, between = ([x.index if x else -1 for x in xs] for xs in (inputs, outputs, intermediates))
        operator = schema.OperatorT(len(self.model.operatorCodes), inputs, outputs, intermediates=between)
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
            operator.builtinOptions = options
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)

    def op(self, name, *inputs, options=None, like=None, dtype=None, coding=None, count=None, shape=None, between=()):
        """The result has the coding of `like`, or the one given, or one for the range that it has in floats."""
        outputs = []
        for _ in range(count or 1):
            measured = shape is None and self.graph is self.model.subgraphs[0]
            found, low, high = self.seen[len(self.made)] if measured and self.seen else (shape or (), 0, 0)
            kind = like.dtype if like else dtype or self.dtype
            own = like.coding if like else (coding or self.coding(low, high, kind)) if kind in INTEGERS else None
            outputs.append(self.tensor(found, kind, own))
            self.made += outputs[-1:] * measured
        self.add(name, inputs, outputs, options, between)
        return outputs if count else outputs[0]

    def content(self, outputs):
        self.graph.outputs = [y.index for y in (outputs if isinstance(outputs, list) else [outputs])]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def options(table, **fields):
    return getattr(schema, f"{table}OptionsT")(**fields)


def by_litert(content, feeds, kernels="BUILTIN_REF"):
    """Each output, over successive calls. Each feed has the calls along its first axis."""
    interpreter = litert.Interpreter(
        model_content=content, experimental_op_resolver_type=litert.OpResolverType[kernels], num_threads=1
    )
    inputs, calls = [detail["index"] for detail in interpreter.get_input_details()], []
    for index, feed in zip(inputs, feeds, strict=True):
        interpreter.resize_tensor_input(index, feed.shape[1:])
    interpreter.allocate_tensors()
    for arrays in zip(*feeds, strict=True):
        for index, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        calls.append([interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()])
    return [np.stack(output) for output in zip(*calls, strict=True)]


def build(case, format="float32", name="model"):
    """A case's file, and inputs for some calls."""
    trial = Builder("float32", name)
    case(trial)
    seen = [(y.shape[1:], float(y.min()), float(y.max())) for y in by_litert(trial.content(trial.made), trial.feeds)]
    builder = Builder(format, name, seen)
    return builder.content(case(builder)), builder.feeds
