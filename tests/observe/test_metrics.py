import dataclasses
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

import basalt_compile as bc
from basalt_compile import metrics


@pytest.fixture(autouse=True)
def _empty_table():
    metrics.reset()


def parsed(snapshot):
    families = text_string_to_metric_families(snapshot.to_prometheus())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_figures_in_json():
    for micros in (4, 1, 3, 2):
        metrics.record("matmul", micros * 1000, elements=10, bytes=40)
    found = json.loads(metrics.snapshot().to_json())
    assert list(found["memory"]) == ["liveTensors", "liveBytes", "peakBytes", "graphNodes", "residentBytes"]
    assert found["memory"]["residentBytes"] > 1e7
    assert found["operators"] == {
        "matmul": {
            "calls": 4,
            "elements": 40,
            "bytes": 160,
            "totalMs": 0.01,
            "opsPerSec": 4e5,
            "elementsPerSec": 4e6,
            "meanUs": 2.5,
            "p50Us": 2,
            "p95Us": 3,
            "p99Us": 3,
            "maxUs": 4,
        }
    }


def test_quantiles_cover_the_last_256_calls_and_the_rest_cover_all():
    for micros in (1_000_000, *range(256, 0, -1)):
        metrics.record("op", micros * 1000)
    figures = metrics.snapshot().operators["op"]
    assert (figures.calls, figures.p50_us, figures.p95_us, figures.p99_us, figures.max_us) == (257, 128, 243, 253, 1e6)


def test_odd_samples():
    for blank in ("", " \t", None):
        metrics.record(blank, 5)
    metrics.record("op", -5, -1, np.int64(-1))
    for bad in (("op", float("nan")), ("op", 1, "2"), (3, 1)):
        with pytest.raises(bc.ParameterError):
            metrics.record(*bad)
    ((name, figures),) = metrics.snapshot().operators.items()
    assert (name, figures.calls, figures.total_ms, figures.elements, figures.bytes) == ("op", 1, 1e-6, 0, 0)


def test_timed_records_on_an_exception_too():
    with pytest.raises(KeyError), metrics.timed("lookup", elements=3):
        raise KeyError
    assert metrics.snapshot().operators["lookup"].elements == 3


def test_a_snapshot_never_changes():
    metrics.record("op", 1)
    snapshot = metrics.snapshot()
    metrics.record("op", 1)
    metrics.reset()
    assert (snapshot.operators["op"].calls, metrics.snapshot().operators) == (1, {})
    with pytest.raises(TypeError):
        snapshot.operators["other"] = None
    with pytest.raises(dataclasses.FrozenInstanceError):
        snapshot.operators["op"].calls = 2


def test_counts_are_exact_under_eight_threads():
    def work(thread):
        for index in range(2000):
            metrics.record(f"op{index % 4}", 1000, thread, 2)
            if index % 500 == 0:
                assert all(each.bytes == 2 * each.calls for each in metrics.snapshot().operators.values())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
    samples = parsed(metrics.snapshot())
    for name in ("op0", "op1", "op2", "op3"):
        assert samples["basalt_operator_calls_total", name] == 4000
        assert samples["basalt_operator_elements_total", name] == 500 * sum(range(8))


@pytest.mark.parametrize("name", ["plain", 'a"} 1\nb{c="', "back\\slash\\n", "卷积 </script>", " padded,=# "])
def test_any_name_reads_back(name):
    metrics.record(name, 2000, 6)
    snapshot = metrics.snapshot()
    samples = parsed(snapshot)
    assert list(json.loads(snapshot.to_json())["operators"]) == [name]
    assert [samples["basalt_operator_latency_seconds", name, q] for q in ("0.5", "0.95", "0.99")] == [2e-6] * 3
    assert samples["basalt_operator_throughput_elements_per_second", name] == 3e6


def test_a_name_that_is_not_unicode_does_not_spoil_the_scrape():
    metrics.record("file\udcff", 1)
    assert parsed(metrics.snapshot())["basalt_operator_calls_total", "file\\udcff"] == 1


def test_the_collector_follows_a_context_until_it_closes():
    registry = CollectorRegistry(auto_describe=True)
    with bc.Basalt(1) as context:
        registry.register(metrics.Collector(context))
        weights = bc.parameter(np.zeros(1024))
        metrics.record("op", 1)
        assert registry.get_sample_value("basalt_native_live_tensors") == 1
        assert registry.get_sample_value("basalt_native_live_bytes") == weights.numpy().nbytes
        assert registry.get_sample_value("basalt_operator_calls_total", {"op": "op"}) == 1
        assert metrics.snapshot().memory.live_bytes == 4096
    assert dataclasses.astuple(metrics.snapshot(context).memory)[:4] == (0, 0, 0, 0)


def test_a_scrape_on_another_thread_sees_the_context_in_which_the_collector_was_made():
    registry = CollectorRegistry()
    with bc.Basalt(1), ThreadPoolExecutor(1) as pool:
        registry.register(metrics.Collector())
        weights = bc.parameter(np.zeros(1024))
        assert pool.submit(registry.get_sample_value, "basalt_native_live_bytes").result() == weights.numpy().nbytes
