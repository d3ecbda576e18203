"""Large tensors are read from the model's file straight into their arrays."""

import os
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import basalt_compile as bc
from tests.support import needs_module

onnx = needs_module("onnx")
loading = needs_module("basalt_compile.importers.onnx.loading")
tensors = needs_module("basalt_compile.importers.onnx.tensors")


def holding(*arrays):
    """A model that returns the first array, from a `Constant`, and has the others as weights."""
    helper = onnx.helper
    first, *rest = (onnx.numpy_helper.from_array(array, f"w{index}") for index, array in enumerate(arrays))
    first.data_location, first.doc_string = onnx.TensorProto.DEFAULT, "fields that come after the data"
    node = helper.make_node("Constant", [], ["y"], value=first)
    graph = helper.make_graph([node], "graph", [], [onnx.ValueInfoProto(name="y")], rest, doc_string="long" * 10_000)
    return helper.make_model(graph)


def test_a_skimmed_model_is_the_same_model(tmp_path, rng):
    kinds = ("float32", "int64", "bool", ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.float8_e4m3fn)
    arrays = [rng.integers(0, 2, shape).astype(kind) for kind in kinds for shape in ((301, 299), (3,))]
    source, path = holding(*arrays), tmp_path / os.fsdecode(b"100%25 caf\xe9.onnx")
    path.write_bytes(source.SerializeToString())
    graph = loading.load(path).graph
    assert graph.ByteSize() < 50_000
    for array, tensor in zip(arrays, [graph.node[0].attribute[0].t, *graph.initializer], strict=True):
        np.testing.assert_array_equal(tensors.to_array(tensor), array, strict=True)
    for tensor in source.graph.initializer[1::2]:
        tensor.data_location = onnx.TensorProto.DEFAULT
    assert loading.load(path, whole=True) == source


def test_a_graph_owns_one_copy_and_outlives_its_file(tmp_path):
    array, path = np.arange(1 << 20, dtype=np.float32), tmp_path / "model.onnx"
    path.write_bytes(holding(array).SerializeToString())
    bc.from_onnx(path)
    tracemalloc.start()
    graph = bc.from_onnx(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * array.nbytes
    path.write_bytes(b"")
    np.testing.assert_array_equal(bc.compile(graph)(), array)


def test_damage_to_a_large_file_is_named(tmp_path):
    source, path = holding(np.ones((100, 100), np.float32)), tmp_path / "model.onnx"
    content = source.SerializeToString()
    for length in (3, 5, 40, 20_000, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(bc.ParameterError, match="truncated"):
            bc.from_onnx(path)
    source.graph.node[0].attribute[0].t.dims[0] = -1
    path.write_bytes(source.SerializeToString())
    with pytest.raises(bc.ParameterError, match="'w0' is truncated or damaged"):
        bc.from_onnx(path)


def test_a_model_may_come_through_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_bytes, args=[holding(np.ones(50_000)).SerializeToString()]).start()
    assert bc.from_onnx(path).outputs[0].shape == (50_000,)
