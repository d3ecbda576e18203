"""Models of single nodes with named sizes, compared with ONNX Runtime."""

import numpy as np

import basalt_compile as bc
from tests.support import needs_module

onnx, onnxruntime = needs_module("onnx"), needs_module("onnxruntime")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def model(inputs, lines, opset=21, shapes=None, **weights):
    """Each line is a node, and each name on the left of one is an output unless it starts with `t_`."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    parsed = onnx.parser.parse_model(
        f"{header} main ({inputs}) => () {{ {' '.join(lines).replace('ms.', 'com.microsoft.')} }}"
    )
    for name in (name for node in parsed.graph.node for name in node.output if name and not name.startswith("t_")):
        shape = (shapes or {}).get(name)
        parsed.graph.output.append(
            onnx.helper.make_tensor_value_info(name, 1, shape) if shape else onnx.ValueInfoProto(name=name)
        )
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return parsed


def session(source, optimised=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED if optimised else levels.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(optimised or "")
    return onnxruntime.InferenceSession(source.SerializeToString(), options)


def assert_like_runtime(source, calls, atol=2e-5):
    """One compiled function gives every output of ONNX Runtime for each dict of inputs."""
    theirs, ours = session(source), bc.compile(bc.from_onnx(source))
    for feeds in calls:
        found = ours(**feeds)
        found = found if isinstance(found, tuple) else [found]
        for output, result, wanted in zip(source.graph.output, found, theirs.run(None, feeds), strict=True):
            sizes = {name: array.shape for name, array in feeds.items()}
            np.testing.assert_allclose(result, wanted, 1e-4, atol, strict=True, err_msg=f"{output.name} for {sizes}")
