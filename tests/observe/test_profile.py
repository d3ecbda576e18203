import html.parser
import itertools
import json
import resource
import threading

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import metrics
from basalt_compile.observe.profile import EVENT
from basalt_compile.observe.recorder import wall_nanoseconds

ODD = '<b x="1">&*/\n层'


def model(first="hidden"):
    rng, x = np.random.default_rng(0), bc.input("x", ("batch", 64))
    weights = bc.parameter(rng.standard_normal((64, 128)), f"{first}.weight")
    return bc.Graph([x], bc.relu(x @ weights) @ bc.parameter(rng.standard_normal((128, 32)), "head.weight"))


def test_profiling_changes_neither_the_code_nor_the_result(rng):
    plain, profiled, x = bc.compile(model()), bc.compile(model(), profile=True), rng.standard_normal((300, 64))
    assert plain.source == profiled.source
    with pytest.raises(bc.GraphError, match="call the function first"):
        profiled.profile()
    metrics.reset()
    expected = plain(x)
    assert not metrics.snapshot().operators
    with pytest.raises(bc.ParameterError, match="profile=True"):
        plain.profile()
    assert np.array_equal(profiled(x), expected)
    assert np.array_equal(profiled(x=x, out=np.empty_like(expected)), expected)
    assert profiled(x[:0]).shape == (0, 32)
    assert {name: each.calls for name, each in metrics.snapshot().operators.items()} == {
        "hidden: matmul+relu": 2,
        "head: matmul": 2,
    }


def test_the_table_is_of_the_commonest_shape_under_layer_names():
    function = bc.compile(model(), threads=1, profile=True)
    for rows in (100, 100, 100, 7):
        function(np.ones((rows, 64), "float32"))
    profile = function.profile()
    assert (profile.calls, profile.dims, profile.threads) == (3, {"batch": 100}, 1)
    assert [(kernel.layer, kernel.flops, kernel.bytes) for kernel in profile.kernels] == [
        ("hidden", 2 * 100 * 64 * 128, 4 * (100 * 64 + 64 * 128 + 100 * 128)),
        ("head", 2 * 100 * 128 * 32, 4 * (100 * 128 + 128 * 32 + 100 * 32)),
    ]
    headings, hidden, head, total, method = str(profile).splitlines()
    assert "GFLOP/s  of peak" in headings
    assert ("hidden: relu(" in hidden, "head: " in head, "100.0%" in total) == (True, True, True)
    assert f"{profile.peak_flops / 1e9:.0f} GFLOP/s" in method
    assert 0 < profile.peak_flops < 1e13  # more would mean that the compiler had dropped the loop


def test_overlapping_kernels_share_the_time_of_their_phase():
    events = np.array([(1, 2, 0, 10), (0, 1, 0, 20), (0, 2, 10, 20), (2, 1, 25, 32)], EVENT)
    assert wall_nanoseconds(events, np.array([0, 0, 1, 2])).tolist() == [15, 5, 7, 0]


def test_a_failed_call_raises_and_is_not_counted():
    index = bc.input("index", (1,), "int64")
    function = bc.compile([index], bc.constant([1.0, 2.0])[index], profile=True)
    assert function([1]) == 2
    with pytest.raises(bc.ParameterError):
        function([5])
    assert function.profile().calls == 1


def test_the_trace_has_a_track_for_each_thread(tmp_path):
    function, x = bc.compile(model(ODD), threads=1, profile=True), np.ones((500, 64), "float32")
    function(x)
    thread = threading.Thread(target=function, args=(x,))
    thread.start()
    thread.join()
    events = json.loads(function.profile().write_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"] for event in events if event["name"] == "thread_name"}
    assert len(tracks) == 2
    for track in tracks:
        tasks = [event for event in events if event["ph"] == "X" and event["tid"] == track]
        assert {task["name"] for task in tasks} == {f"{ODD}: matmul+relu", "head: matmul"}
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(tasks))


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_is_whole_and_names_stay_text(tmp_path):
    function = bc.compile(model(ODD), profile=True)
    assert "GFLOP/s" not in Page(function.report(tmp_path / "before.html")).text
    function(np.ones((100, 64)))
    page = Page(function.report(tmp_path / "report.html"))
    for part in (f"{ODD}: matmul+relu", "GFLOP/s", "relu[batch, 128]: 51,200 bytes at 0", function.source):
        assert part in page.text
    assert not {"b", "script", "link", "img"} & {tag for tag, _ in page.tags}
    targets = {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}
    assert {attributes["href"] for _, attributes in page.tags if "href" in attributes} == targets
    assert sum(tag == "path" for tag, _ in page.tags) == 3  # x, hidden, head, output


def test_a_function_without_kernels(tmp_path):
    x = bc.input("x", (0,))
    function = bc.compile([x], {"same": x + 1}, profile=True)
    function(np.zeros(0))
    assert function.profile().seconds == 0
    assert "x → same" in Page(function.report(tmp_path / "report.html")).text


def test_kernels_in_a_loop_count_every_turn(tmp_path):
    x = bc.input("x", (4, "time", 8))
    function = bc.compile([x], bc.nn.RNN(8, 16)(x)[0], profile=True)
    function(np.ones((4, 50, 8)))
    kernels = function.profile().kernels
    assert sum(kernel.flops for kernel in kernels if "matmul" in kernel.name) == 2 * 4 * 50 * (8 + 16) * 16
    page = Page(function.report(tmp_path / "report.html"))
    assert "(in a loop, × time)" in page.text
    assert sum(tag == "path" for tag, _ in page.tags) > len(kernels) - 1


def test_a_report_or_a_trace_replaces_only_its_own_kind_and_never_by_halves(tmp_path):
    x = bc.input("x", (2,))
    function = bc.compile([x], x + 1, profile=True)
    function([1, 2])
    for write, path in ((function.report, tmp_path / "a.html"), (function.profile().write_trace, tmp_path / "a.json")):
        path.write_text("Mine")
        with pytest.raises(bc.ParameterError, match="not replaced"):
            write(path)
        path.write_text("")
        whole, limits = write(write(path)).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))  # as if the disk were full
        try:
            with pytest.raises(OSError, match="too large"):
                write(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert path.read_bytes() == whole
