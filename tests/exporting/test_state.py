"""Training and streaming in an export, and the way back into Python."""

import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import optim
from tests.exporting import models
from tests.exporting.building import loaded, run_main


def batch(rng):
    return rng.normal(size=(7, 6)), rng.integers(0, 3, 7)


@pytest.mark.parametrize("trained", ["all", "head"])
def test_training_follows_python_and_comes_back(tmp_path, rng, trained):
    predict, train, parameters = models.classifier(trained)
    train(*batch(rng))  # so that the optimizer's state is not zeros
    before = [parameter.numpy() for parameter in parameters]
    folder = bc.export({"predict": predict, "train": train}, tmp_path, name="net", max_dims={"batch": 7})
    for parameter, value in zip(parameters, before, strict=True):
        np.testing.assert_array_equal(parameter.numpy(), value)

    model = loaded(folder, "net")()
    for rate in (0.05, 0.05, 0.2, 0.2, 0, 0.01):
        train.optimizer.lr, data = rate, batch(rng)
        model.set_learning_rate(rate)
        assert model.train(*data) == pytest.approx(train(*data), rel=1e-4)
    np.testing.assert_allclose(model.predict(data[0]), predict(data[0]), atol=1e-4)
    model.save_state(tmp_path / "state.bin")

    bc.seed(0)
    fresh_predict, fresh_train, _ = models.classifier(trained)
    fresh_predict.load_state(tmp_path / "state.bin")
    np.testing.assert_allclose(fresh_predict(data[0]), model.predict(data[0]), atol=1e-5)
    fresh_train.load_state(tmp_path / "state.bin")
    assert fresh_train.optimizer.lr == pytest.approx(0.01)
    for _ in range(3):
        assert fresh_train(*data) == pytest.approx(model.train(*data), rel=1e-4)


def test_a_saved_function_reads_the_state_of_its_original(tmp_path, rng):
    _, train, _ = models.classifier()
    bc.save(tmp_path / "train.basalt", train)
    model, data = loaded(train.export(tmp_path, name="net", max_dims={"batch": 7}), "net")(), batch(rng)
    model.run(*data)
    model.save_state(tmp_path / "state.bin")
    copy = bc.load(tmp_path / "train.basalt")
    copy.load_state(tmp_path / "state.bin")
    assert copy(*data) == pytest.approx(model.run(*data), rel=1e-5)


def test_groups_accumulation_and_an_average_are_exported(tmp_path, rng):
    x, net = bc.input("x", (2,)), bc.nn.Linear(2, 1)
    optimizer = optim.SGD([{"params": net.weight}, {"params": net.bias}], 0.1, accumulation_steps=2)
    average = optim.AveragedModel(net)
    train, predict = bc.compile([x], net(x).sum() ** 2, optimizer=[optimizer, average]), bc.compile([x], average(x))
    model = loaded(bc.export({"train": train, "predict": predict}, tmp_path, name="net"), "net")()
    optimizer.param_groups[1]["lr"] = 0.3
    model.set_learning_rate_1(0.3)
    for data in rng.normal(size=(5, 2)):
        assert model.train(data) == pytest.approx(train(data), rel=1e-5)
        assert model.predict(data) == pytest.approx(predict(data), rel=1e-5)


def test_streams_and_random_draws_are_state(tmp_path):
    x, total = bc.input("x", (64,)), bc.state(np.ones(64), "total")
    stream = bc.compile([x], [total, bc.dropout(x, 0.5)], updates={total: total + x}, training=True)
    model_class, ones = loaded(stream.export(tmp_path, name="stream"), "stream"), np.ones(64)
    first, second = model_class(), model_class()
    calls = [first.run(ones) for _ in range(3)]
    np.testing.assert_array_equal(calls, [stream(ones) for _ in range(3)])
    assert [call[0][0] for call in calls] == [1, 2, 3]
    assert not np.array_equal(calls[0][1], calls[1][1])
    np.testing.assert_array_equal(second.run(ones), calls[0])
    first.save_state(tmp_path / "state.bin")
    second.load_state(tmp_path / "state.bin")
    np.testing.assert_array_equal(second.run(ones), first.run(ones))


def test_each_optimizer_has_its_own_rate(tmp_path):
    a, b = bc.parameter(np.ones(2), "a"), bc.parameter(np.ones(2), "b", dtype="float64")
    steps = {p.name: bc.compile([], p.sum(), optimizer=optim.SGD([p], lr=0.5)) for p in (a, b)}
    model = loaded(bc.export(steps, tmp_path, name="pair"), "pair")()
    model.b_set_learning_rate(0.125)
    assert [model.a(), model.a(), model.b(), model.b()] == [2, 1, 2, 1.75]


def counter(name="total"):
    x, total = bc.input("x", (2,)), bc.state(np.zeros(2), name)
    return bc.compile([x], total, updates={total: total + x}), total


def test_a_save_that_fails_leaves_the_last_state(tmp_path):
    model, path = loaded(counter()[0].export(tmp_path / "c", name="count"), "count")(), tmp_path / "state.bin"
    model.run([1, 2])
    model.save_state(path)
    model.run([1, 2])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))  # as if the disk were full
    try:
        with pytest.raises(OSError, match="too large"):
            model.save_state(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    model.load_state(path)
    assert model.run([0, 0]).tolist() == [1, 2]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["c", "state.bin"]


def test_a_state_of_the_first_format_still_loads():
    function, total = counter()
    function.load_state(Path(__file__).parent / "state_format_1.bin")
    assert total.numpy().tolist() == [3, 4]


def test_a_wrong_state_is_refused_and_changes_nothing(tmp_path):
    whole, (function, total) = (Path(__file__).parent / "state_format_1.bin").read_bytes(), counter()
    for content, message in [
        (b"", "not the state of an export"),
        (whole[:-1], "has 127 bytes, but its state has 128"),
        (whole[:8] + b"\3" + whole[9:], "format 3"),
        (whole[:44] + b"\0" + whole[45:], "damaged"),
        (whole[:12] + b"\xff" + whole[13:], "damaged"),
    ]:
        (tmp_path / "state.bin").write_bytes(content)
        with pytest.raises(bc.ParameterError, match=message):
            function.load_state(tmp_path / "state.bin")
    with pytest.raises(bc.ParameterError, match="No such file"):
        function.load_state(tmp_path / "missing.bin")
    with pytest.raises(bc.ParameterError, match="another function"):
        counter("other")[0].load_state(Path(__file__).parent / "state_format_1.bin")
    assert total.numpy().tolist() == [0, 0]


def test_functions_that_cannot_be_told_apart_are_not_guessed(tmp_path):
    (one, _), (two, _) = counter(), counter()
    loaded(bc.export({"one": one, "two": two}, tmp_path, name="twins"), "twins")().save_state(tmp_path / "state.bin")
    with pytest.raises(bc.ParameterError, match="several functions that look like this one"):
        two.load_state(tmp_path / "state.bin")


SAVING = """
#include "count.h"
#include <stdio.h>
static uint64_t state[COUNT_STATE_BYTES / 8], workspace[COUNT_WORKSPACE_BYTES / 8 + 1];
static void save(const char *path)
{
    FILE *file = fopen(path, "wb");
    fwrite(state, sizeof state, 1, file);
    fclose(file);
}
int main(void)
{
    const float x[2] = {1, 2};
    float total[2];
    FILE *file = fopen("first.bin", "rb");
    const size_t bytes = fread(state, 1, sizeof state, file);
    if (count_state_check(state, bytes) || count_run(count_weights, state, workspace, x, total)) return 1;
    if (count_state_seal(state) || count_state_check(state, sizeof state)) return 2;
    save("sealed.bin");
    for (size_t bit = 0; bit < 8 * sizeof state; bit++) {
        ((unsigned char *)state)[bit / 8] ^= 1 << bit % 8;
        if (!count_state_check(state, sizeof state)) return 3;
        ((unsigned char *)state)[bit / 8] ^= 1 << bit % 8;
    }
    if (!count_state_check(state, sizeof state - 1) || count_run(count_weights, state, workspace, x, total)) return 4;
    save("unsealed.bin");
    return 0;
}
"""


def test_c_reads_the_first_format_and_seals_a_state_so_that_any_changed_bit_shows(tmp_path):
    function, total = counter()
    first = shutil.copy(Path(__file__).parent / "state_format_1.bin", tmp_path / "first.bin")
    run_main(function.export(tmp_path, name="count"), SAVING, "count.c")
    model, sealed = loaded(tmp_path, "count")(), (tmp_path / "sealed.bin").read_bytes()
    model.load_state(first)
    function.load_state(tmp_path / "sealed.bin")
    damaged = [sealed[:at] + bytes([sealed[at] ^ 3]) + sealed[at + 1 :] for at in range(len(sealed))]
    for content in [(tmp_path / "unsealed.bin").read_bytes(), *damaged]:
        (tmp_path / "state.bin").write_bytes(content)
        with pytest.raises(bc.ParameterError):
            function.load_state(tmp_path / "state.bin")
        with pytest.raises(ValueError, match="damaged"):
            model.load_state(tmp_path / "state.bin")
    assert total.numpy().tolist() == [4, 6]
    assert model.run([0, 0]).tolist() == [3, 4]
