import signal

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn, optim
from tests.support import needs_module

X = np.linspace(-1, 1, 20, dtype=np.float32).reshape(10, 2)
Y = X @ np.float32([[1], [-2]]) + 1


def make_step(lr=0.1, batch="batch", dropout=0):
    x, y = bc.input("x", (batch, 2)), bc.input("y", (batch, 1))
    net = nn.Sequential(nn.Dropout(dropout), nn.Linear(2, 1))
    return bc.compile([x, y], net(x).mse(y), optimizer=optim.SGD(net.parameters(), lr))


def weights(step):
    return [p.numpy() for p in step.graph.parameters()]


def test_it_learns_validates_schedules_and_saves(tmp_path, capsys):
    step = make_step()
    options = {"scheduler": optim.StepLR(step.optimizer, 15, 0.5), "checkpoint": tmp_path / "step"}
    history = bc.fit(step, (X, Y), epochs=30, batch_size=4, validate=(X, Y), **options)
    assert history["loss"][-1] < history["loss"][0] / 100
    assert history["lr"] == [0.1] * 15 + [0.05] * 15
    weight, bias = weights(step)
    assert history["val_loss"][-1] == pytest.approx(np.mean((X @ weight + bias - Y) ** 2), rel=1e-2, abs=1e-10)
    np.testing.assert_equal(weights(bc.load(tmp_path / "step")), [weight, bias])
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "data", [(X, Y), [X, Y], {"y": Y, "x": X}, [(X[:7], Y[:7]), {"x": X[7:], "y": Y[7:]}], ((X, Y),)]
)
def test_every_form_of_data_gives_the_mean_loss_of_a_row(data):
    step = make_step(lr=0)
    assert bc.fit(step, data, epochs=2, batch_size=3)["loss"] == pytest.approx([step(X, Y).item()] * 2)


def test_shuffling_is_seeded_and_may_be_turned_off():
    def run(shuffle):
        bc.seed(1)
        return bc.fit(make_step(), (X, Y), epochs=2, batch_size=3, shuffle=shuffle)["loss"]

    assert run(True) == run(True) != run(False)


def test_validation_is_in_inference_mode_or_by_a_function():
    step = make_step(lr=0, dropout=0.5)
    assert len(set(bc.fit(step, [(X, Y)], epochs=3, validate=[(X, Y)])["val_loss"])) == 1
    assert bc.fit(step, [(X, Y)], epochs=2, validate=lambda: {"auc": np.float32(0.5)})["val_auc"] == [0.5, 0.5]


def test_ctrl_c_saves_and_returns(tmp_path):
    def batches():
        yield X, Y
        signal.raise_signal(signal.SIGINT)
        yield X, Y

    step, previous = make_step(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        history = bc.fit(step, batches(), epochs=1, checkpoint=tmp_path / "step")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (history.interrupted, history["loss"]) == (True, [])
    bc.seed(0)
    once = make_step()
    once(X, Y)
    np.testing.assert_equal(weights(bc.load(tmp_path / "step")), weights(once))


def test_a_loss_that_is_not_finite_names_its_place_and_spares_the_weights():
    step = make_step()
    with pytest.raises(bc.GraphError, match="epoch 1, batch 2: the loss is not finite"):
        bc.fit(step, [(X, Y), (X * np.nan, Y)], epochs=2)
    assert all(np.isfinite(value).all() for value in weights(step))


def test_batches_that_do_not_start_anew_are_an_error():
    class Once:
        rest = iter([(X, Y)])

        def __iter__(self):
            return self.rest

    with pytest.raises(bc.ParameterError, match="must start anew"):
        bc.fit(make_step(), Once(), epochs=2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data": iter([(X, Y)])}, "data is an iterator"),
        ({"validate": iter([(X, Y)])}, "validate is an iterator"),
        ({"data": (X, Y[:9])}, "equally many rows"),
        ({"data": (X[:0], Y[:0])}, "no batches"),
        ({"data": (X,)}, "no value was given for 'y'"),
        ({"batch_size": None}, "batch_size"),
        ({"batch_size": 4}, "exactly 5 rows"),
        ({"epochs": -1}, "epochs"),
        ({"checkpoint": "no such folder/step"}, "cannot be written"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(changes, cause):
    step = make_step(batch=5)
    before = weights(step)
    with pytest.raises(bc.BasaltError, match=cause):
        bc.fit(step, **{"data": (X, Y), "epochs": 2, "batch_size": 5} | changes)
    np.testing.assert_equal(weights(step), before)


def test_a_terminal_gets_a_bar_and_names_stay_text(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    bc.fit(make_step(), (X, Y), epochs=2, batch_size=4, validate=lambda: {"[/bold]": 1})
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("1/3", "epoch 2/2  loss", "val_[/bold] 1"))


def test_the_history_plots_itself(tmp_path):
    needs_module("matplotlib")
    history = bc.fit(make_step(), (X, Y), epochs=3, batch_size=4, validate=lambda: 0.5)
    figure = history.plot(tmp_path / "history.png")
    assert [list(axes.lines[0].get_ydata()) for axes in figure.axes] == [history["loss"], [0.5] * 3]
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


def test_ragged_arrays_are_refused():
    with pytest.raises(bc.ShapeError, match="an array for each input"):
        bc.fit(make_step(), ([X, Y], [X, Y]), epochs=1, batch_size=2)
