"""What the ranks run: `python jobs.py NAME [CHECKPOINT]`."""

import io
import signal
import sys

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal

import basalt_compile as bc
from basalt_compile import distributed, nn, optim

WORLD = MPI.COMM_WORLD
RANK = WORLD.rank
x, labels = bc.input("x", ("batch", 6)), bc.input("labels", ("batch",), "int64")


def classifier(seed):
    bc.seed(seed)
    net = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3))
    return net, bc.cross_entropy(net(x), labels)


def batch(seed, rows=10):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((rows, 6), "float32"), rng.integers(0, 3, rows)


def weights(net):
    return np.concatenate([parameter.numpy().ravel() for parameter in net.parameters()])


def small_step():
    net, loss = classifier(0)
    return net, distributed.data_parallel([x, labels], loss, optimizer=optim.SGD(net.parameters(), 0.1, 0.9))


def match():
    for make in (lambda p: optim.SGD(p, 0.1, 0.9), lambda p: optim.AdamW(p, 0.01, max_grad_norm=0.1)):
        (alone, whole_loss), (net, loss) = classifier(0), classifier(RANK)  # rank 0's weights must prevail
        whole = bc.compile([x, labels], whole_loss, optimizer=make(alone.parameters()))
        step = distributed.data_parallel([x, labels], loss, optimizer=make(net.parameters()))
        for index, cut in enumerate([5, 5, 3, 9, 0, 10] * 4):
            features, classes = batch(index)
            own = slice(cut, None) if RANK else slice(cut)
            assert_allclose(step(features[own], labels=classes[own]), whole(features, classes), rtol=0, atol=1e-5)
            if index == 10:
                step.optimizer.lr, whole.optimizer.lr = 0.5 if RANK else 0.02, 0.02  # rank 0's must prevail
        assert_allclose(weights(net), weights(alone), rtol=0, atol=1e-5)
        assert_array_equal(*WORLD.allgather(weights(net)))
        if RANK == 0:
            print("largest difference", np.abs(weights(net) - weights(alone)).max())


def masked():
    def loss_of(net):
        each, mask = bc.cross_entropy(net(x), labels.clip(0), reduction="none"), labels > 1
        few = (each * mask).sum() / mask.sum().clip(1)
        return nn.CrossEntropyLoss()(net(x), labels) + few + (each * (labels >= 0)).mean() / (labels >= 0).mean()

    (alone, _), (net, _) = classifier(0), classifier(0)
    whole = bc.compile([x, labels], loss_of(alone), optimizer=optim.SGD(alone.parameters(), 0.1))
    step = distributed.data_parallel([x, labels], loss_of(net), optimizer=optim.SGD(net.parameters(), 0.1))
    features, classes = batch(0)[0], np.array([-100, -100, 2, -100, 0, 1, 1, 0, -100, 0])
    for cut in (2, 4, 0):
        own = slice(cut, None) if RANK else slice(cut)
        assert_allclose(step(features[own], classes[own]), whole(features, classes), rtol=1e-5)
    assert_allclose(weights(net), weights(alone), rtol=0, atol=1e-5)
    with pytest.raises(bc.BasaltError, match="but was given"):
        step(features[:, RANK:], classes)


def state():
    norm = nn.BatchNorm1d(6)
    bc.seed(0)
    dropped, head = bc.dropout(norm(x), 0.5), nn.Linear(6, 3)
    net, loss = nn.Sequential(norm, head), bc.cross_entropy(head(dropped), labels)
    step = distributed.data_parallel([x, labels], loss, optimizer=optim.SGD(net.parameters(), 0.1))
    features, classes = batch(0)
    step(*((features[3:], classes[3:]) if RANK else (features[:3], classes[:3])))
    assert_allclose(norm.running_mean.numpy(), 0.1 * features.mean(0), atol=1e-6)
    assert_array_equal(*WORLD.allgather(norm.running_var.numpy()))
    masks = WORLD.allgather(bc.compile([x], dropped == 0, training=True)(features))
    assert not np.array_equal(*masks)
    variables = [node.attrs["variable"] for node in bc.compile(step.graph, training=True)._specification.variables]
    before = [variable.read() for variable in variables]
    with pytest.raises(bc.GraphError, match="running_var"):
        step((features - features.mean(0)) * (1e20 if RANK else 1), classes)
    assert all(np.array_equal(variable.read(), old) for variable, old in zip(variables, before, strict=True))


def recover():
    net, step = small_step()
    (features, classes), before = batch(RANK), weights(net)
    for bad in ((features[:, :5], classes), (features, classes + 3)):
        with pytest.raises(ValueError if RANK else bc.GraphError, match=None if RANK else "rank 1 failed"):
            step(*(bad if RANK else (features, classes)))
    with pytest.raises(bc.GraphError, match="not finite"):
        step(features * (np.nan if RANK else 1), classes)
    with pytest.raises(bc.GraphError, match="any rows"):
        step(features[:0], classes[:0])
    assert_array_equal(weights(net), before)
    assert step(features, classes) > step(features, classes)

    summed = bc.cross_entropy(net(x), labels, reduction="sum")
    mean = bc.cross_entropy(net(x), labels)
    refused = [(summed, "their sum"), (mean + summed * 0.5, "their sum"), (mean.sqrt(), "ends in sqrt")]
    for loss, cause in [*refused, (net(x)[labels > 0].mean(), "depends on data")]:
        with pytest.raises(bc.ParameterError, match=cause):
            distributed.data_parallel([x, labels], loss, optimizer=step.optimizer)
    other = bc.parameter(np.ones(6 if RANK else 1))
    with pytest.raises(bc.GraphError, match="ranks 0 and 1 have different parameters"):
        distributed.data_parallel([x], (x * other).mean(), optimizer=optim.SGD([other], 0.1))


def fit_and_resume():
    net, step = small_step()
    bc.fit(step, batch(RANK, rows=7 + RANK), epochs=2, batch_size=4)
    saved = io.BytesIO()
    bc.save(saved, step)
    loaded = bc.load(io.BytesIO(saved.getvalue()))
    resumed = distributed.data_parallel(loaded.graph.inputs, loaded.graph.outputs[0], optimizer=loaded.optimizer)
    for index in range(3):
        assert resumed(*batch(index + RANK)) == step(*batch(index + RANK))
    assert_array_equal(*WORLD.allgather(weights(net)))


def uneven():
    (net, step), (alone, loss) = small_step(), classifier(0)
    whole = bc.compile([x, labels], loss, optimizer=optim.SGD(alone.parameters(), 0.1, 0.9))
    shares = [batch(0), batch(1, 3), batch(2)], [batch(3, 5)]
    batches = [tuple(map(np.concatenate, zip(shares[0][0], shares[1][0], strict=True))), *shares[0][1:]]
    with step.join():
        for own in shares[1 - RANK]:
            step(*own)
    bc.fit(whole, batches, epochs=1)
    for ours, theirs in [(shares[RANK], batches), ([] if RANK else batches, batches)]:
        found, expected = bc.fit(step, ours, epochs=2, validate=ours), bc.fit(whole, theirs, epochs=2, validate=theirs)
        assert_allclose([*found.values()], [*expected.values()], rtol=1e-5)
    assert_allclose(weights(net), weights(alone), rtol=0, atol=1e-5)
    assert_array_equal(*WORLD.allgather(weights(net)))


def fit_is_resumed():
    class Cut(optim.ExponentialLR):
        def step(self):
            if self.last_epoch == cut_at:
                raise TimeoutError
            super().step()

    def run(**options):
        bc.seed(RANK)
        net = nn.Sequential(nn.Linear(6, 9), nn.Dropout(0.3), nn.Linear(9, 3))
        groups = [{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": 0.05}]
        optimizer, average, logits = optim.Adam(groups, 0.1, accumulation_steps=2), optim.AveragedModel(net), net(x)
        outputs = {"loss": bc.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).mean()}
        step = distributed.data_parallel([x, labels], outputs, optimizer=[optimizer, average])
        options |= {"scheduler": Cut(optimizer, 0.9), "scheduler_interval": "batch", "batch_size": 3}
        history = bc.fit(step, batch(RANK, rows=8 + 7 * RANK), epochs=3, **options)
        return np.concatenate([weights(net), weights(average), *history.values()])

    cut_at, options = 4, {"checkpoint": sys.argv[2], "checkpoint_every": 3, "resume": True}
    with pytest.raises(TimeoutError):
        run(**options)
    cut_at = None
    resumed = run(**options)
    assert_array_equal(resumed, run())
    assert_array_equal(*WORLD.allgather(resumed))
    with pytest.raises(bc.BasaltError, match="cannot be written"):
        run(checkpoint="no such folder/run")


def fail_at_start():
    if RANK:
        raise RuntimeError("no data here")
    small_step()


def leave(how):
    _, step = small_step()
    for index in range(5):
        if RANK and index == 2:
            return how()
        step(*batch(index))
    return None


JOBS = {
    "succeeds": lambda: (match(), masked(), recover(), state(), fit_and_resume(), uneven(), fit_is_resumed()),
    "fails_at_start": fail_at_start,
    "raises": lambda: leave(lambda: 1 / 0),
    "exits": lambda: leave(lambda: sys.exit(3)),
    "is_killed": lambda: leave(lambda: signal.raise_signal(signal.SIGKILL)),
    "has_fewer_batches": lambda: leave(lambda: None),
}

if __name__ == "__main__":
    JOBS[sys.argv[1]]()
