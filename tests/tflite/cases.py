"""Each operator, with the options that change what it does, in the formats that LiteRT has kernels for."""

from functools import partial

import numpy as np

from tests.tflite.building import INTEGERS, options

SAME, VALID = 0, 1
NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
FLOAT, INT8, BOTH = "float32", "int8", "float32 int8"
CASES = {}  # by name, a function and its formats


def case(name, formats, function, **settings):
    CASES[name] = partial(function, **settings), formats.split()


def convolution(m, x=None, kernel=(3, 3), inputs=5, outputs=7, stride=(1, 1), dilation=(1, 1), padding=SAME, **more):
    x = x or m.input(2, 9, 8, inputs * more.get("groups", 1))
    moves = dict(zip(("strideH", "strideW", "dilationHFactor", "dilationWFactor"), stride + dilation, strict=True))
    moves |= {"padding": padding, "fusedActivationFunction": more.get("activation", NONE)}
    if more.get("depthwise"):
        weights = m.weights(1, *kernel, outputs, axis=3)
        name, table = "DEPTHWISE_CONV_2D", options("DepthwiseConv2D", depthMultiplier=outputs // inputs, **moves)
    else:
        weights = m.weights(outputs, *kernel, inputs, axis=more.get("axis", 0))
        name, table = "CONV_2D", options("Conv2D", **moves)
    return m.op(name, x, weights, m.bias(outputs, x, weights), options=table)


case("convolution", "float32 float16 dynamic int8 uint8 int16", convolution, activation=RELU)
case("strided convolution", INT8, convolution, kernel=(4, 3), stride=(2, 3), activation=RELU_N1_TO_1)
case("dilated convolution", "dynamic int8", convolution, dilation=(2, 3), padding=VALID, axis=None)
case("grouped convolution", INT8, convolution, inputs=2, outputs=6, groups=3)
case("depthwise", "float32 dynamic int8", convolution, depthwise=True, outputs=5, stride=(2, 2), activation=RELU6)
case("depthwise multiplier", "int8 uint8", convolution, depthwise=True, outputs=10, dilation=(2, 1))
case("depthwise of one channel", INT8, convolution, depthwise=True, inputs=1, outputs=8, stride=(2, 2))


def transposed(m, sides, kernel, stride, padding):
    x, weights = m.input(1, 4, 5, 3), m.weights(4, *kernel, 3, axis=0)
    table = options(
        "TransposeConv", padding=padding, strideH=stride[0], strideW=stride[1], fusedActivationFunction=RELU
    )
    return m.op("TRANSPOSE_CONV", m.integers([1, *sides, 4]), weights, x, m.bias(4, x, weights), options=table)


case("transposed", "float32 int8 dynamic", transposed, sides=(7, 10), kernel=(3, 4), stride=(2, 2), padding=SAME)
case("transposed with gaps", INT8, transposed, sides=(12, 7), kernel=(2, 3), stride=(3, 1), padding=VALID)


def dense(m, x=None, inputs=12, outputs=9, axis=None, bias=True, **fields):
    x, weights = x or m.input(2, 3, inputs), m.weights(outputs, inputs, axis=axis)
    shift = m.bias(outputs, x, weights) if bias else None
    return m.op("FULLY_CONNECTED", x, weights, shift, options=options("FullyConnected", **fields))


case("dense", "float32 float16 dynamic int8 uint8 int16", dense, fusedActivationFunction=RELU)
case("dense by channel", "dynamic int8", dense, axis=0, bias=False, keepNumDims=True, asymmetricQuantizeInputs=True)
case(
    "batch matmul",
    BOTH,
    lambda m: m.op(
        "BATCH_MATMUL", m.input(2, 1, 6, 4), m.input(3, 5, 6), options=options("BatchMatMul", adjX=True, adjY=True)
    ),
)


def nibbles(m):
    x, weights = m.input(2, 8), m.weights(6, 8)
    if m.format == INT8:
        codes = m.rng.integers(-7, 8, (6, 4, 2))
        pairs = (codes[..., 0] & 15 | codes[..., 1] << 4).astype(np.uint8)
        weights = m.tensor((6, 8), "int4", (0.04, 0), pairs)
    return m.op("FULLY_CONNECTED", x, weights, m.bias(6, x, weights), options=options("FullyConnected"))


case("dense of 4 bits", INT8, nibbles)


def pool(m, operator, x=None, kernel=(3, 2), stride=(2, 1), padding=SAME, activation=NONE):
    x = x or m.input(2, 7, 6, 5)
    return m.op(
        operator,
        x,
        like=x,
        options=options(
            "Pool2D",
            padding=padding,
            strideH=stride[0],
            strideW=stride[1],
            filterHeight=kernel[0],
            filterWidth=kernel[1],
            fusedActivationFunction=activation,
        ),
    )


case("max pool", BOTH, pool, operator="MAX_POOL_2D", activation=RELU_N1_TO_1)
case("average pool", "float32 int8 uint8 int16", pool, operator="AVERAGE_POOL_2D")
case("average pool and relu", INT8, pool, operator="AVERAGE_POOL_2D", padding=VALID, activation=RELU)
case("l2 pool", FLOAT, pool, operator="L2_POOL_2D")


def unary(m, operator, low=-4.0, table=None, coding=None):
    fixed = coding and m.format in INTEGERS and coding[m.format]
    return m.op(operator, m.input(6, 37, low=low, high=7.0), options=table, coding=fixed)


PROBABILITY = {"int8": (1 / 256, -128), "uint8": (1 / 256, 0)}
for operator in ("ABS", "ELU", "EXP", "HARD_SWISH", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"):
    case(operator, BOTH, unary, operator=operator)
for operator in ("CEIL", "COS", "FLOOR", "NEG", "ROUND", "SIGN", "SIN", "SQUARE", "ZEROS_LIKE"):
    case(operator, FLOAT, unary, operator=operator)
for operator in ("LOG", "RSQRT", "SQRT"):
    case(operator, BOTH, unary, operator=operator, low=0.2)
case("LOGISTIC", BOTH, unary, operator="LOGISTIC", coding=PROBABILITY)
case("TANH", BOTH, unary, operator="TANH", coding={"int8": (1 / 128, 0)})
case("GELU", BOTH, unary, operator="GELU", table=options("Gelu", approximate=True))
case("LEAKY_RELU", "float32 int8 int16", unary, operator="LEAKY_RELU", table=options("LeakyRelu", alpha=0.3))
case("SOFTMAX", "float32 int8 uint8", unary, operator="SOFTMAX", table=options("Softmax", beta=1.5), coding=PROBABILITY)
case("LOG_SOFTMAX", BOTH, unary, operator="LOG_SOFTMAX", coding={"int8": (16 / 256, 127)})
case(
    "L2_NORMALIZATION", BOTH, unary, operator="L2_NORMALIZATION", table=options("L2Norm"), coding={"int8": (1 / 128, 0)}
)
case("QUANTIZE", BOTH, lambda m: m.op("QUANTIZE", m.input(50), dtype="uint8", coding=(0.017, 100)))
case("DEQUANTIZE", FLOAT, lambda m: m.op("DEQUANTIZE", m.op("QUANTIZE", m.input(50), dtype="int8", coding=(0.017, -9))))
case("CAST", FLOAT, lambda m: [m.op("CAST", m.input(20), dtype=dtype) for dtype in ("int32", "bool")])


def binary(m, operator, table=None, dtype=None, same=False):
    a = m.input(3, 4, 9)
    b = m.input(4, 1) if same else m.input(4, 1, low=0.5, high=1.7)
    fields = table and options(table, fusedActivationFunction=RELU_N1_TO_1)
    return m.op(operator, a, b, options=fields, dtype=dtype, like=a if same and not dtype else None)


for operator in ("ADD", "SUB", "MUL"):
    case(operator, "float32 int8 uint8", binary, operator=operator, table=operator.title())
case("DIV", BOTH, binary, operator="DIV", table="Div")
for operator in ("MAXIMUM", "MINIMUM"):
    case(operator, BOTH, binary, operator=operator, same=True)
for operator in ("SQUARED_DIFFERENCE", "PRELU"):
    case(operator, BOTH, binary, operator=operator)
for operator in ("FLOOR_DIV", "FLOOR_MOD"):
    case(operator, FLOAT, binary, operator=operator)
for operator in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    case(operator, INT8, binary, operator=operator, dtype="bool", same=True)
case("POW", FLOAT, lambda m: m.op("POW", m.input(9, low=0.1), m.input(9)))
case("ATAN2", FLOAT, lambda m: m.op("ATAN2", m.input(9), m.input(9)))
case("ADD_N", FLOAT, lambda m: m.op("ADD_N", m.input(9), m.input(9), m.input(9)))


def on_integers(m):
    a, b = m.input(20, low=-50, high=50, dtype="int32"), m.input(20, low=1, high=7, dtype="int32")
    names = ("DIV", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR", "RIGHT_SHIFT")
    total = m.op("ADD", a, b, like=a, options=options("Add", fusedActivationFunction=RELU6))
    large = m.input(6, 3, low=-2e9, high=2e9, dtype="int32")  # beyond float32's integers, with sums beyond int32
    means = [m.op("MEAN", x, m.integers([-1]), like=a) for x in (a, large)]
    return [total, *means, *(m.op(name, a, b, like=a) for name in names)]


def on_truths(m):
    a, b, x, y = m.input(4, dtype="bool"), m.input(4, dtype="bool"), m.input(4, 4), m.input(4, 4)
    return [
        *(m.op(name, a, b, like=a) for name in ("LOGICAL_AND", "LOGICAL_OR")),
        *(m.op(name, a, m.integers([0]), like=a) for name in ("REDUCE_ALL", "REDUCE_ANY")),
        *(m.op(name, m.op("LOGICAL_NOT", a, like=a), x, y, like=x) for name in ("SELECT", "SELECT_V2")),
    ]


case("integers", FLOAT, on_integers)
case("truths", FLOAT, on_truths)


def with_integers(m, operator, given=(), shape=(2, 4, 6, 4), table=None, rescales=False, **settings):
    x = m.input(*shape)
    like = None if rescales or "dtype" in settings else x
    return m.op(operator, x, *map(m.integers, given), options=table, like=like, **settings)


def moved(operator, *given, formats=INT8, name=None, **settings):
    case(name or operator, formats, with_integers, operator=operator, given=given, **settings)


moved("MEAN", [1, 2], formats="float32 int8 uint8", table=options("Reducer", keepDims=True), rescales=True)
moved("SUM", [-1, 0, 3], formats=BOTH, rescales=True)
moved("REDUCE_PROD", [0], formats=FLOAT)
moved("REDUCE_MAX", [1])
moved("REDUCE_MIN", 2)
moved("ARG_MAX", -1, table=options("ArgMax", outputType=2), dtype="int32")
moved("ARG_MIN", [1], formats=FLOAT, table=options("ArgMin", outputType=4), dtype="int64")
moved("CUMSUM", 1, formats=FLOAT, table=options("Cumsum", exclusive=True, reverse=True))
moved("RESHAPE", [4, -1])
moved("RESHAPE", name="reshape by option", table=options("Reshape", newShape=[-1, 6]))
moved("SQUEEZE", shape=(1, 3, 1, 1), table=options("Squeeze", squeezeDims=[0, -1]))
moved("EXPAND_DIMS", -2)
moved("TRANSPOSE", [2, 0, 3, 1])
moved("REVERSE_V2", [1])
moved("BROADCAST_TO", [2, 3, 4], shape=(3, 1))
moved("TILE", [2, 3], shape=(2, 2))
moved("SHAPE", table=options("Shape", outType=2), dtype="int32")
moved("RANK", dtype="int32")
moved("PAD", [[0, 0], [1, 2], [0, 1], [3, 0]], formats=BOTH)
moved("MIRROR_PAD", [[1, 2], [2, 0]], shape=(3, 4), table=options("MirrorPad", mode=0))
moved("MIRROR_PAD", [[1, 2], [2, 0]], name="symmetric padding", shape=(3, 4), table=options("MirrorPad", mode=1))
moved("SLICE", [1, 0, 2, 1], [1, -1, 3, 2])
moved("STRIDED_SLICE", [1, -1, 0], [2, 0, 5], [1, -1, 2], table=options("StridedSlice", shrinkAxisMask=1, endMask=2))
moved(
    "STRIDED_SLICE",
    *([0, 0, 1], [0, 0, 9], [1, 1, 1]),
    name="slice with an ellipsis",
    table=options("StridedSlice", ellipsisMask=1, newAxisMask=2),
)
moved("UNPACK", count=4, table=options("Unpack", num=4, axis=-1))
moved("SPLIT_V", [1, -1, 2], 2, count=3, table=options("SplitV", numSplits=3))
moved("SPACE_TO_DEPTH", table=options("SpaceToDepth", blockSize=2))
moved("DEPTH_TO_SPACE", shape=(1, 2, 3, 8), table=options("DepthToSpace", blockSize=2))
moved("SPACE_TO_BATCH_ND", [2, 3], [[1, 1], [0, 3]])
moved("BATCH_TO_SPACE_ND", [2, 3], [[1, 0], [0, 2]], shape=(12, 2, 3, 2))
moved("GATHER", [[3, 0], [1, 1]], table=options("Gather", axis=2))
moved("GATHER", [[3, 0, 5], [1, 1, 2]], name="gather by batch", table=options("Gather", axis=2, batchDims=1))
moved("GATHER_ND", [[1, 3], [0, 2]])
for corners, centres in ((False, False), (True, False), (False, True)):
    fields, how = {"alignCorners": corners, "halfPixelCenters": centres}, f"corners={corners}, centres={centres}"
    table = options("ResizeNearestNeighbor", **fields)
    moved("RESIZE_NEAREST_NEIGHBOR", [8, 11], name=f"nearest, {how}", table=table)
    moved("RESIZE_BILINEAR", [3, 11], name=f"bilinear, {how}", formats=BOTH, table=options("ResizeBilinear", **fields))


def joined(m):
    a, b = m.input(2, 6), m.input(2, 6)
    return [
        m.op("CONCATENATION", a, b, like=a, options=options("Concatenation", axis=-1)),
        m.op("PACK", a, b, like=a, options=options("Pack", valuesCount=2, axis=1)),
        m.op("PADV2", a, m.integers([[1, 0], [0, 2]]), m.constant(1.5, like=a), like=a),
        *m.op("SPLIT", m.integers(1), a, like=a, count=3, options=options("Split", numSplits=3)),
    ]


def at_given_places(m):
    x, at = m.input(5, 6), m.input(2, low=0, high=3.9, dtype="int32")
    on, off = m.constant(2.0), m.constant(-1.0)
    best = [m.tensor((5, 2), dtype) for dtype in ("float32", "int32")]
    m.add("TOPK_V2", [x, m.integers(2)], best)
    return [
        *best,
        m.op("SLICE", x, at, m.integers([2, 3])),
        m.op("DYNAMIC_UPDATE_SLICE", x, m.input(3, 4), at),
        m.op("ONE_HOT", at, m.integers(4), on, off, options=options("OneHot", axis=0)),
        m.op("FILL", m.op("BROADCAST_ARGS", m.integers([3, 1]), m.integers([2]), like=at), on),
        m.op("RANGE", m.integers(1), m.integers(8), m.integers(3), like=at),
    ]


case("joined", INT8, joined)
case(
    "concatenation that rescales",
    "uint8",
    lambda m: m.op("CONCATENATION", m.input(9), m.input(9, high=9), options=options("Concatenation")),
)
case("at given places", FLOAT, at_given_places)
case(
    "EMBEDDING_LOOKUP",
    "float32 dynamic",
    lambda m: m.op("EMBEDDING_LOOKUP", m.input(5, low=0, high=6, dtype="int32"), m.weights(6, 4, axis=0)),
)


def variable(m, shape, coding, dtype=None):
    return m.tensor(shape, *((dtype or m.dtype, coding) if m.format in INTEGERS else ("float32",)), variable=True)


def lstm(m, steps=(6,), coupled=False, peepholes=False, outputs=None, normed=False, **fields):
    batch, cells, hidden, integer = 2, 8, (1 / 127, 3), m.format in INTEGERS
    x, gates = m.input(*((*steps, batch) if fields.get("timeMajor") else (batch, *steps)), 5), range(coupled, 4)

    def each(make, wanted=True, among=range(4)):
        return [make(gate) if wanted and gate in gates else None for gate in among]

    weights, width = each(lambda _: m.weights(cells, 5)), outputs or cells
    recurrent = each(lambda _: m.weights(cells, width))
    seen = each(lambda _: m.weights(cells, dtype="int16" if integer else "int8", spread=0.3), peepholes, (0, 1, 3))
    biases = each(lambda gate: m.bias(cells, x, weights[gate]))
    between = [m.tensor([0], "float32") for _ in range(4)] + [m.tensor([0], "int8", hidden)] if integer else []
    projection = m.weights(outputs, cells) if outputs else None
    shift = m.bias(outputs, between and between[4], projection) if outputs else None
    h, c = (
        variable(m, (batch, width), (0.012, -5) if outputs else hidden),
        variable(m, (batch, cells), (2**-12, 0), "int16"),
    )
    norms = each(lambda _: m.weights(cells, dtype="float32", spread=1), normed)
    name, table = ("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM") if steps else ("LSTM", "LSTM")
    inputs = [x, *weights, *recurrent, *seen, *biases, projection, shift, h, c, *norms]
    return m.op(name, *inputs, like=h, between=between, options=options(table, fusedActivationFunction=TANH, **fields))


case("lstm", "float32 dynamic int8", lstm, cellClip=10.0)
case(
    "lstm with extras", BOTH, lstm, coupled=True, peepholes=True, outputs=8, timeMajor=True, cellClip=0.7, projClip=0.5
)
case("one step of a normed lstm", FLOAT, lstm, steps=(), normed=True, peepholes=True, outputs=3)


def rnn(m):
    inputs = m.input(2, 5, 3), m.weights(4, 3), m.weights(4, 4), m.bias(4, None, None), variable(m, (2, 4), None)
    return [
        m.op("UNIDIRECTIONAL_SEQUENCE_RNN", *inputs, options=options("SequenceRNN", fusedActivationFunction=RELU)),
        m.op(
            "RNN",
            m.input(2, 3),
            *inputs[1:4],
            variable(m, (2, 4), None),
            options=options("RNN", fusedActivationFunction=TANH),
        ),
    ]


def svdf(m):
    x, features = m.input(2, 7), m.weights(6, 7)
    taps, state = (
        m.weights(6, 3, dtype="int16" if m.format == INT8 else "int8"),
        variable(m, (2, 18), (0.001, 0), "int16"),
    )
    table = options("SVDF", rank=2, fusedActivationFunction=RELU)
    return m.op("SVDF", x, features, taps, m.bias(3, state, taps), state, options=table)


def streaming(m):
    """A ring of the last frames in a variable, as streaming keyword spotters keep it."""
    x = m.input(1, 2, 4)

    def handle():
        return m.op("VAR_HANDLE", dtype="resource", shape=(), options=options("VarHandle", sharedName="ring"))

    def start():
        m.add("ASSIGN_VARIABLE", [handle(), m.constant(np.linspace(0, 1, 12).reshape(1, 3, 4), like=x)], [])
        return []

    m.add("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=m.subgraph(start)))
    old = m.op("READ_VARIABLE", ring := handle(), like=x, shape=(1, 3, 4))
    frames = m.op("CONCATENATION", old, x, like=x, options=options("Concatenation", axis=1))
    m.add("ASSIGN_VARIABLE", [ring, m.op("SLICE", frames, m.integers([0, 2, 0]), m.integers([1, 3, 4]), like=x)], [])
    return dense(m, frames, inputs=20)


def branches(m):
    x, flag = m.input(3), m.input(1, dtype="bool")
    yes, no = (m.subgraph(lambda x, name=name: [m.op(name, x, shape=(3,))], x) for name in ("EXP", "NEG"))
    return m.op("IF", flag, x, options=options("If", thenSubgraphIndex=yes, elseSubgraphIndex=no))


def loop(m):
    rows, count, total = m.input(4, 3), m.integers(0), m.input(3)

    def body(count, rows, total):
        row = m.op("GATHER", rows, count, shape=(3,), options=options("Gather"))
        total = m.op("TANH", m.op("ADD", total, row, shape=(3,)), shape=(3,))
        return [m.op("ADD", count, m.integers(1), like=count), rows, total]

    carried = count, rows, total
    again = m.subgraph(lambda count, *_: [m.op("LESS", count, m.integers(4), dtype="bool")], *carried)
    outputs = [m.tensor(x.record.shape, x.dtype) for x in carried]
    m.add(
        "WHILE",
        carried,
        outputs,
        options("While", condSubgraphIndex=again, bodySubgraphIndex=m.subgraph(body, *carried)),
    )
    return m.op("NEG", outputs[2])


case("rnn", "float32 dynamic", rnn)
case("svdf", "float32 dynamic int8", svdf)
case("streaming", BOTH, streaming)
case("branches", FLOAT, branches)
case("loop", FLOAT, loop)


def network(m, batch=1, free=(0,)):
    """A small image classifier, with what such models usually have."""
    x = convolution(m, m.input(batch, 12, 12, 3, free=free), inputs=3, outputs=8, stride=(2, 2), activation=RELU)
    y = convolution(m, x, depthwise=True, inputs=8, outputs=8, activation=RELU6)
    y = convolution(m, y, kernel=(1, 1), inputs=8, outputs=8)
    y = pool(m, "AVERAGE_POOL_2D", m.op("ADD", x, y, options=options("Add")), (2, 2), (2, 2), VALID)
    y = dense(m, m.op("RESHAPE", y, m.integers([-1, 72]), like=y), inputs=72, outputs=10)
    return m.op("SOFTMAX", y, options=options("Softmax", beta=1.0), coding=PROBABILITY.get(m.format))
