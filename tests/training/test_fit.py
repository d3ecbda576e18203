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


def test_a_batch_weighs_by_its_named_rows_whichever_input_has_them():
    scales, x, w = bc.input("scales", (2,)), bc.input("x", ("batch", 2)), bc.parameter(1.0)
    step = bc.compile([scales, x], (x * scales * w).mean(), optimizer=optim.SGD([w], 0))
    batches = [([1, 1], X[:9]), ([1, 1], X[9:])]
    history = bc.fit(step, batches, epochs=1, validate=batches)
    assert history["loss"] + history["val_loss"] == pytest.approx([X.mean()] * 2, abs=1e-6)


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


def test_single_numbers_among_the_outputs_are_measured():
    x, y, net = bc.input("x", ("batch", 2)), bc.input("y", ("batch", 1)), nn.Linear(2, 1)
    outputs = {"total": net(x).mse(y), "rows": net(x), "positive": (y > 0.9).mean(), "lr": x.mean() * 0}
    step = bc.compile([x, y], outputs, optimizer=optim.SGD(net.parameters(), 0.1))
    history = bc.fit(step, (X, Y), epochs=1, batch_size=4, validate=(X[:3], Y[:3]))
    assert list(history) == ["loss", "positive", "output_3", "val_loss", "val_positive", "val_output_3", "lr"]
    assert (*history["positive"], *history["val_positive"]) == pytest.approx((np.mean(Y > 0.9), 1))


def test_it_stops_early_with_the_best_weights_and_lowers_the_rate_on_a_plateau():
    step, scores, seen = make_step(), iter([np.nan, 1, 3, 2, 3.05, np.nan, 9]), []

    def validate():
        seen.append(weights(step))
        return next(scores)

    plateau = optim.ReduceLROnPlateau(step.optimizer, "max", factor=0.5, patience=0)
    options = {"monitor": "val_score", "mode": "max", "patience": 3, "min_delta": 0.1, "keep_best": True}
    history = bc.fit(step, [(X, Y)], epochs=20, validate=validate, scheduler=plateau, **options)
    assert (history.best_epoch, history.stopped_early) == (2, True)
    assert history["lr"] == [0.1, 0.05, 0.05, 0.05, 0.025, 0.025]
    np.testing.assert_equal(weights(step), seen[2])


def test_a_schedule_by_batch_counts_the_steps_that_change_the_weights():
    x, w = bc.input("x", ("batch", 2)), bc.parameter(0.0)
    optimizer = optim.SGD([w], 1, accumulation_steps=2)
    step, scheduler = bc.compile([x], w + 0 * x.mean(), optimizer=optimizer), optim.ExponentialLR(optimizer, 0.5)
    bc.fit(step, X, epochs=3, batch_size=4, scheduler=scheduler, scheduler_interval="batch")
    assert (w.item(), optimizer.accumulated) == (-(1 + 0.5 + 0.25 + 0.125), 1)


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
        ({"resume": True}, "checkpoint=path"),
        ({"resume": "step.basalt"}, "checkpoint=path"),
        ({"checkpoint_every": 2}, "checkpoint=path"),
        ({"scheduler_interval": "step"}, "'epoch' or 'batch'"),
        ({"patience": 0}, "patience"),
        ({"patience": 1, "monitor": "val_loss"}, "the measures are loss"),
        ({"patience": 1, "validate": lambda: 1}, "say which of its results"),
        ({"keep_best": True, "validate": lambda: 1, "monitor": "val_score"}, "say which way"),
        ({"keep_best": "best.basalt"}, "keep_best"),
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
