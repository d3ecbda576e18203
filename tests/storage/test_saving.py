import copy
import io
import json
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import basalt_compile as bc
from basalt_compile import nn, optim, program
from basalt_compile.graph.node import OPS
from basalt_compile.ops import lowered, reference
from basalt_compile.passes import loops
from tests.storage.models import batch, from_bytes, to_bytes, training_step, varied_feeds, varied_graph
from tests.support import ROOT, run_python

RESUME = """
import pickle, sys
import basalt_compile as bc
from tests.storage.models import batch
step, twin = bc.load(sys.argv[1]), pickle.loads(open(sys.argv[2], "rb").read())
for function in (step, twin):
    print([function(*batch(index)).tobytes().hex() for index in range(5, 10)])
bc.save(sys.argv[1], step)
"""


def test_five_steps_a_new_process_and_five_more_equal_ten(tmp_path):
    step, path, pickled = training_step(), tmp_path / "step.basalt", tmp_path / "step.pickle"
    for index in range(5):
        step(*batch(index))
    step.optimizer.lr = 0.003
    bc.save(path, step)
    pickled.write_bytes(pickle.dumps(step))
    losses = [step(*batch(index)).tobytes().hex() for index in range(5, 10)]
    assert run_python("-c", RESUME, path, pickled).splitlines() == [str(losses)] * 2
    assert path.read_bytes() == to_bytes(step)


def test_format_version_1_opens_and_goes_on():
    step = bc.load(ROOT / "tests/storage/version_1.basalt")
    expected = json.loads((ROOT / "tests/storage/version_1.json").read_text())
    assert (type(step.optimizer), step.optimizer.betas, step.optimizer.lr) == (optim.AdamW, (0.8, 0.9), 0.01)
    assert_allclose([step(*batch(index)) for index in range(3, 6)], expected["next_losses"], rtol=1e-4)


def test_a_graph_comes_back_whole():
    graph = varied_graph()
    loaded = from_bytes(to_bytes(graph))
    assert to_bytes(loaded) == to_bytes(graph)
    assert [(x.name, x.shape, x.dtype) for x in loaded.inputs] == [(x.name, x.shape, x.dtype) for x in graph.inputs]
    expected, found = (bc.compile(each)(*varied_feeds()) for each in (graph, loaded))
    assert list(found) == ["rows", "total", "slope"]
    for name in expected:
        assert_array_equal(found[name], expected[name])


def test_constants_keep_their_bits():
    payload = np.uint32([0x7FC01234]).view("float32")
    arrays = [payload, np.float32([np.inf, -0.0]), np.float64(np.pi), np.int64([-(2**63)]), np.uint64(2**64 - 1)]
    arrays += [np.zeros((0, 3), "float16"), np.array([True, False])]
    loaded = from_bytes(to_bytes(bc.Graph([], [bc.constant(array, array.dtype) for array in arrays])))
    for tensor, array in zip(loaded.outputs, arrays, strict=True):
        assert (tensor.shape, tensor.dtype, tensor.numpy().tobytes()) == (array.shape, array.dtype, array.tobytes())


def test_a_function_keeps_what_it_was_compiled_with():
    x, calls = bc.input("x", (4, 2)), bc.state(0, "calls")
    first, noise, pinned, last = nn.Linear(2, 8).freeze(), nn.Dropout(0.5), nn.Dropout(0.5).eval(), nn.Linear(8, 1)
    optimizer = optim.SGD([*first.parameters(), *last.parameters()], 0.1, momentum=0.5)
    outputs = {"loss": (last(pinned(noise(first(x)))) ** 2).mean(), "calls": calls}
    step = bc.compile([x], outputs, optimizer=optimizer, updates={calls: calls + 1}, threads=1)
    step(np.ones((4, 2)))
    first.freeze(False), last.freeze(), noise.eval(), pinned.train()
    twin = copy.deepcopy(step)
    assert to_bytes(twin) == to_bytes(step)
    assert [twin(np.ones((4, 2))) for _ in range(3)] == [step(np.ones((4, 2))) for _ in range(3)]
    assert twin(np.ones((4, 2)))["calls"] == 4 == calls.numpy()


@pytest.mark.parametrize(
    "again", [lambda x: from_bytes(to_bytes(x)), lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy]
)
def test_functions_that_travel_together_share_their_weights_and_their_optimizer(again):
    x, w = bc.input("x", (2,)), bc.parameter(np.ones(2))
    loss, optimizer = (w * x).sum(), optim.SGD([w], 0.5)
    steps = {name: bc.compile([x], loss, optimizer=optimizer) for name in ("first", "second")}
    copies = again({"predict": bc.compile([x], loss), **steps})
    copies["first"]([1, 1])
    copies["first"].optimizer.lr = 0.25
    copies["second"]([1, 1])
    assert (copies["predict"]([1, 1]), w.numpy().sum(), optimizer.lr) == (0.5, 2, 0.5)


def test_a_model_loads_into_the_current_context():
    content = pickle.dumps(bc.Graph([], bc.parameter(np.ones(100))))
    with bc.Basalt() as b:
        graph = pickle.loads(content)
        assert b.stats().live_bytes == 400 == graph.parameters()[0].numpy().nbytes
    with bc.Basalt(memory_limit=100), pytest.raises(bc.OutOfMemoryError):
        pickle.loads(content)


def test_a_graph_5000_deep():
    x = start = bc.input("x", ())
    c = bc.input("c", ())
    for _ in range(5000):
        x = x + c
    loaded = from_bytes(to_bytes(bc.Graph([start, c], [x, bc.grad(x, c)])))
    assert reference.evaluate(loaded._output_nodes, dict(zip(loaded._input_nodes, (0, 1), strict=True))) == [5000, 5000]


def test_every_primitive_but_the_compilers_own_has_a_rule():
    internal = {
        op for module in (lowered, loops) for op in vars(module).values() if any(op is each for each in OPS.values())
    }
    assert {op for op in OPS.values() if not op.valid} <= internal
    assert not any(op.valid for op in (lowered.PACK, lowered.PRODUCT, lowered.PREPARED, loops.CLOSED_LOOP))


KILLED = """
import os, signal, sys
import basalt_compile as bc
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
bc.save(sys.argv[1], bc.Graph([], bc.constant(2)))
"""


def test_a_kill_during_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "model é.basalt"
    bc.save(path, bc.Graph([], bc.constant(1)))
    assert subprocess.run([sys.executable, "-c", KILLED, path], cwd=ROOT, check=False).returncode == -9
    assert bc.load(path).outputs[0].item() == 1


def test_a_save_keeps_links_and_permissions(tmp_path):
    path, link = tmp_path / "model", tmp_path / "latest"
    path.touch(0o600)
    link.symlink_to(path)
    bc.save(str(link), bc.Graph([], bc.constant(1)))
    assert link.is_symlink()
    assert (path.stat().st_mode & 0o777, bc.load(path).outputs[0].item()) == (0o600, 1)


def test_what_cannot_be_saved_says_why_and_writes_nothing(tmp_path):
    graph = bc.Graph([], bc.constant(1))
    with pytest.raises(bc.ParameterError, match="For a module"):
        bc.save(tmp_path / "model", nn.Linear(1, 1))
    with pytest.raises(bc.ParameterError, match="path or a binary file"):
        bc.save(graph, tmp_path / "model")
    with pytest.raises(bc.UnsupportedError, match="must be strings"):
        bc.save(tmp_path / "model", {1: graph})
    with pytest.raises(FileNotFoundError, match="absent/model"):
        bc.save(tmp_path / "absent/model", graph)
    assert not list(tmp_path.iterdir())


def test_an_archive_that_was_zipped_again_still_loads():
    content, again = to_bytes(varied_graph()), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(again, "w", zipfile.ZIP_DEFLATED) as new:
        new.writestr(".DS_Store", "")
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    assert to_bytes(from_bytes(again.getvalue())) == content


def test_a_loaded_function_is_built_only_when_it_is_called(monkeypatch):
    step = training_step()
    content, build = to_bytes(step), program.Executable.__init__
    monkeypatch.setattr(program.Executable, "__init__", lambda *arguments: pytest.fail("it was built"))
    loaded = from_bytes(content)
    assert to_bytes(loaded) == content
    assert loaded.memory.parameter_bytes == step.memory.parameter_bytes
    monkeypatch.setattr(program.Executable, "__init__", build)
    assert loaded(*batch(0)) == step(*batch(0))


def test_a_pipe_is_written_into_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        bc.save(pipe, bc.Graph([], bc.constant(2)))
        assert from_bytes(reader.read()).outputs[0].item() == 2
    assert pipe.is_fifo()
