"""Damaged and hostile files. BASALT_FUZZ_SCALE multiplies the number of mutations, for a long run."""

import contextlib
import copy
import io
import json
import os
import random
import zipfile

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import program
from basalt_compile.graph.node import OPS
from basalt_compile.ops import reference
from basalt_compile.storage import archive, nodes
from tests.storage.models import from_bytes, opened, sealed, to_bytes, training_step, varied_feeds, varied_graph

SCALE = int(os.environ.get("BASALT_FUZZ_SCALE", "1"))
INJECTION = "*/\n#error injected\n/*"
ODD_VALUES = [None, True, -1, 0, 1, 2, 3, 7, 2**31, 2**62, 2**70, 0.5, "", INJECTION, [], [0], [1, 0], [[]], {}]
ODD_VALUES += [{"dtype": name} for name in ("bool", "float16", "float64", "int8", "object")]
ODD_VALUES += [{"size": [[1, "batch"], [-9]]}, {"size": [[1, INJECTION]]}, {"node": 0}, {"float": "7ff8" + "0" * 12}]


@pytest.fixture(scope="module")
def content():
    return to_bytes(varied_graph())


def test_a_file_cut_short_is_named(content, tmp_path):
    path = tmp_path / "cut.basalt"
    for length in (*range(0, len(content), 97), len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(bc.ParameterError, match=r"cut\.basalt' is damaged.*cut short"):
            bc.load(path)


def test_changed_bytes_are_noticed_or_harmless(content):
    chance = random.Random(0)
    for _ in range(300 * SCALE):
        damaged = bytearray(content)
        for _ in range(chance.randint(1, 3)):  # half of them fall in the zip's own headers
            span = chance.choice([range(len(content)), range(len(content)), range(40), range(-200, 0)])
            damaged[chance.choice(span)] = chance.randrange(256)
        with contextlib.suppress(bc.BasaltError):
            assert to_bytes(from_bytes(bytes(damaged))) == content


def _places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from _places(value[key])


def _mutated(document, chance):
    document = copy.deepcopy(document)
    places = list(_places(chance.choice([document, document["model"], *chance.sample(document["nodes"], 4)])))
    holder, key = chance.choice(places)
    if key == "op":
        holder[key] = chance.choice(sorted(OPS))
    elif chance.random() < 0.1:
        del holder[key]
    elif isinstance(holder[key], int) and chance.random() < 0.7:
        holder[key] += chance.choice([-2, -1, 1, 2])
    else:
        holder[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    return document


def test_a_changed_graph_is_refused_or_runs_as_numpy_would(content):
    """The checksums are right here, so only the rules stand between the file and the C."""
    chance, (document, arrays), survivors = random.Random(1), opened(content), []
    for _ in range(200 * SCALE):
        changed = _mutated(document, chance)
        with contextlib.suppress(bc.BasaltError):
            graph = from_bytes(sealed(changed, arrays))
            survivors += [graph] if changed["nodes"] != document["nodes"] else []
    assert 0 < len(survivors) < 50 * SCALE
    for graph in survivors[: 2 * SCALE]:
        with contextlib.suppress(bc.BasaltError):
            found = bc.compile(graph)(*varied_feeds())
            expected = reference.evaluate(
                graph._output_nodes, dict(zip(graph._input_nodes, varied_feeds(), strict=True))
            )
            np.testing.assert_allclose(found["rows"], expected[0], atol=1e-3)


def test_a_changed_function_is_refused_or_becomes_c(monkeypatch):
    class GeneratedError(bc.BasaltError):
        pass

    def stop(executable, computation, options, *rest, **named):
        assert "\n#error" not in program.generate(computation, options).source
        raise GeneratedError

    chance, (document, arrays) = random.Random(2), opened(to_bytes(training_step()))
    monkeypatch.setattr(program.Executable, "__init__", stop)
    for _ in range(40 * SCALE):
        with pytest.raises(bc.BasaltError):
            from_bytes(sealed(_mutated(document, chance), arrays)).source  # noqa: B018


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("matmul", {"op": "tiled_matmul"}, "not one that a file may hold"),
        ("matmul", {"op": "system"}, "no such primitive"),
        ("matmul", {"inputs": [0, 0]}, "do not fit"),
        ("matmul", {"inputs": [10**6, 0]}, "leads nowhere"),
        ("transpose", {"attrs": {"axes": [0, 0, 1, 2]}}, "not an order"),
        ("broadcast", {"inputs": [0]}, "does not fill"),
        ("reshape", {"attrs": {"shape": [-1, 4]}}, "negative"),
        ("reshape", {"attrs": {"shape": [0, 2**40, 2**40]}}, "too large"),
        ("reshape", {"attrs": {"shape": [INJECTION]}}, "wrong type"),
        ("scatter", {"attrs": {"axis": 0, "combine": INJECTION}}, "no way to combine"),
        ("gather", {"inputs": [0, 0]}, "indices are float32"),
    ],
)
def test_a_bad_node_is_named(content, op, change, message):
    document, arrays = opened(content)
    next(node for node in document["nodes"] if node["op"] == op).update(change)
    with pytest.raises(bc.ParameterError, match=rf"node \d+ .*{message}"):
        from_bytes(sealed(document, arrays))


def test_sizes_out_of_range_never_reach_the_c():
    x = bc.input("x", (4,))
    document, arrays = opened(to_bytes(bc.Graph([x], x[1:3])))
    document["nodes"][-1]["attrs"]["start"] = 3
    with pytest.raises(bc.BasaltError, match="out of range"):
        bc.compile(from_bytes(sealed(document, arrays)))


def test_a_newer_version_asks_for_an_upgrade(content):
    document, arrays = opened(content)
    with pytest.raises(bc.UnsupportedError, match="upgrade Basalt"):
        from_bytes(sealed(document | {"version": archive.VERSION + 1}, arrays))


def _replaced(content, name, replacement):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new:
        for member in old.namelist():
            new.writestr(member, replacement if member == name else old.read(member))
    return file.getvalue()


def test_an_edited_member_fails_its_checksum(content):
    with pytest.raises(bc.ParameterError, match="checksums"):
        from_bytes(_replaced(content, archive.DOCUMENT, "{}"))


def test_limits(content, monkeypatch):
    with pytest.raises(bc.ParameterError, match="would unpack"):
        from_bytes(_replaced(content, archive.ARRAYS, bytes(archive.FREE_EXPANSION_BYTES + 1)))
    monkeypatch.setattr(nodes, "MAX_NODES", 10)
    with pytest.raises(bc.ParameterError, match="limit of 10"):
        from_bytes(content)


@pytest.mark.parametrize("dtype", ["BF16", "F8_E4M3", "F8_E8M0", "F4", "C64", "X"])
def test_arrays_that_numpy_lacks_are_refused(dtype):
    count = {"BF16": 4, "F4": 16, "C64": 1}.get(dtype, 8)
    header = json.dumps({"0": {"dtype": dtype, "shape": [count], "data_offsets": [0, 8]}}).encode()
    members = {archive.DOCUMENT: b'{"format": "basalt", "version": 1}'}
    members[archive.ARRAYS] = len(header).to_bytes(8, "little") + header + bytes(8)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        for name, data in {**members, archive.CHECKSUMS: archive._checksums(members)}.items():
            zipped.writestr(name, data)
    with pytest.raises(bc.ParameterError, match="damaged"):
        from_bytes(file.getvalue())
