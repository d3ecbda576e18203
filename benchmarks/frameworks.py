"""Each framework's way to make a workload into a function from NumPy arrays to a NumPy array."""

import functools
import warnings

import numpy as np

from benchmarks.builders import BasaltBuilder, JaxBuilder, TorchBuilder
from benchmarks.workloads import ADAMW


def basalt_graph(workload, named=False, folder=None):
    """The workload as a graph; if `named`, with its batch size (and MiniLM's length) left open, if its file allows."""
    import basalt_compile as bc

    if workload.published == "minilm" and not named:
        batch, length = workload.feeds[0].shape
        return bc.from_onnx(onnx_file(workload, folder), dims={"batch_size": batch, "sequence_length": length})
    if workload.published or workload.int8:
        return bc.from_onnx(onnx_file(workload, folder))
    shapes = [("batch", *feed.shape[1:]) if named else feed.shape for feed in workload.feeds]
    inputs = [bc.input(f"x{index}", shapes[index], feed.dtype) for index, feed in enumerate(workload.feeds)]
    return bc.Graph(inputs, workload.result(BasaltBuilder(), *inputs))


def basalt(workload, threads, named=False, folder=None, **options):
    import basalt_compile as bc

    graph = basalt_graph(workload, named, folder)
    optimizer = bc.optim.AdamW(graph.parameters(), **ADAMW) if workload.loss else None
    return bc.compile(graph, optimizer=optimizer, threads=threads, **options)


def _torch_model(workload):
    import torch

    builder, example = TorchBuilder(), tuple(map(torch.from_numpy, workload.batches(1)[0]))

    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return workload.result(builder, *inputs)

    model = Model()
    with torch.no_grad():
        model(*example)
    model.weights = torch.nn.ParameterList(builder.weights)
    return model, example


def pytorch(workload, threads, backend=None):
    import torch

    torch.set_num_threads(threads)
    model, _ = _torch_model(workload)
    if backend:
        torch.compiler.reset()  # or sizes that differ from an earlier workload's would be compiled as free ones
    forward = torch.compile(model, backend=backend) if backend else model
    if not workload.loss:
        return torch.inference_mode()(lambda *arrays: forward(*map(torch.from_numpy, arrays)).numpy())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def step(*arrays):
        optimizer.zero_grad()
        loss = forward(*map(torch.from_numpy, arrays))
        loss.backward()
        optimizer.step()
        return loss.detach().numpy()

    return step


def jax_jit(workload, threads):
    import jax

    builder = JaxBuilder()
    jax.eval_shape(functools.partial(workload.result, builder), *workload.batches(1)[0])
    weights = jax.device_put(builder.weights)

    def result(weights, *inputs):
        builder.weights = weights
        return workload.result(builder, *inputs)

    if not workload.loss:
        forward = jax.jit(result)
        return lambda *arrays: np.asarray(forward(weights, *arrays))

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state, *inputs):
        weights, means, squares, count = state
        loss, gradients = jax.value_and_grad(result)(weights, *inputs)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradients)

        def moved(w, m, v):
            direction = m / (1 - 0.9**count) / (jax.numpy.sqrt(v / (1 - 0.999**count)) + 1e-8)
            return w - ADAMW["lr"] * (direction + ADAMW["weight_decay"] * w)

        return loss, (jax.tree.map(moved, weights, means, squares), means, squares, count + 1)

    state = (weights, *(jax.tree.map(jax.numpy.zeros_like, weights) for _ in range(2)), np.float32(1))

    def step(*arrays):
        nonlocal state
        loss, state = update(state, *arrays)
        return np.asarray(loss)

    return step


def _quantize(workload, source, path):
    """QDQ, with int8 weights by channel and uint8 activations."""
    import onnx
    from onnxruntime import quantization

    names = [each.name for each in onnx.load(source).graph.input]
    feeds = (dict(zip(names, batch, strict=True)) for batch in workload.batches(8))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quantize_static(
        source, path, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def _export(workload, path):
    import torch

    from benchmarks import published

    if workload.published:
        published.export(getattr(published, workload.published)(), (torch.zeros(workload.feeds[0].shape),), None, path)
        return
    model, example = _torch_model(workload)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), example, path, dynamo=False, opset_version=17)


def onnx_file(workload, folder):
    """The path of the workload as an ONNX model, written into `folder` if need be."""
    if workload.published == "minilm":
        from huggingface_hub import hf_hub_download

        return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/model{'_quantized' * workload.int8}.onnx")
    path = folder / f"{workload.name}-{'x'.join(map(str, workload.feeds[0].shape))}.onnx"
    if not path.exists() and workload.int8:
        _quantize(workload, onnx_file(workload.in_float32(), folder), path)
    elif not path.exists():
        _export(workload, path)
    return str(path)


def onnx_runtime(workload, threads, folder):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(onnx_file(workload, folder), options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def openvino(workload, threads, folder):
    import sys

    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its stand-in, which sends nothing
    import openvino

    core = openvino.Core()
    model = core.read_model(onnx_file(workload, folder))
    model.reshape({index: list(feed.shape) for index, feed in enumerate(workload.feeds)})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda *arrays: request.infer(arrays, share_inputs=True)[0]


def prepare(framework, workload, threads, folder):
    """The workload's function in one of the frameworks that `peers` names, or in Basalt."""
    makers = {
        "Basalt": functools.partial(basalt, folder=folder),
        "Basalt, named sizes": functools.partial(basalt, named=True, folder=folder),
        "PyTorch": pytorch,
        "torch.compile": functools.partial(pytorch, backend="inductor"),
        "torch.compile with Basalt": functools.partial(pytorch, backend="basalt"),
        "JAX": jax_jit,
        "ONNX Runtime": functools.partial(onnx_runtime, folder=folder),
        "OpenVINO": functools.partial(openvino, folder=folder),
    }
    return makers[framework](workload, threads)


def peers(workload):
    if workload.loss:
        return ["PyTorch", "torch.compile", "JAX"]
    return ["ONNX Runtime", "OpenVINO", *(["PyTorch", "JAX"] if workload.model and not workload.int8 else [])]
