"""Values and gradients beside PyTorch's."""

import numpy as np

import basalt_compile as bc
from tests.nn.cases import normal, placeholder
from tests.support import needs_module

torch = needs_module("torch")


def close(ours, theirs, what=""):
    theirs = theirs.detach().numpy()
    assert ours.shape == theirs.shape, what
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5 * max(1, abs(theirs).max()), err_msg=str(what))


def twinned(layer, twin):
    twin.load_state_dict({name: torch.from_numpy(value) for name, value in layer.state_dict("torch").items()})
    return twin


class Comparison:
    """Many layers in one compiled function, each against its twin, with a random incoming gradient."""

    def __init__(self, rng):
        self.rng, self.feeds, self.outputs, self.checks = rng, {}, [], []

    def feed(self, array, named=()):
        x = placeholder(f"x{len(self.feeds)}", array, named)
        self.feeds[x] = array
        return x, torch.tensor(array, requires_grad=array.dtype.kind == "f")

    def add(self, what, y, expected, pairs, layer=None, twin=None):
        incoming = normal(self.rng, tuple(expected.shape))
        expected.backward(torch.from_numpy(incoming))
        seed = bc.input(f"x{len(self.feeds)}", (incoming.size,))
        self.feeds[seed] = incoming.ravel()
        named = dict(layer.named_parameters()) if layer is not None else {}
        gradients = bc.grad((y.flatten() * seed).sum(), [*(x for x, _ in pairs), *named.values()])
        wanted = [expected, *(x.grad for _, x in pairs)]
        self.checks.append((what, len(self.outputs), wanted, list(named), layer, twin))
        self.outputs += [y, *gradients]

    def check(self, training):
        results = bc.compile(list(self.feeds), self.outputs, training=training)(*self.feeds.values())
        for what, start, wanted, names, layer, twin in self.checks:
            for ours, theirs in zip(results[start:], wanted, strict=False):
                close(ours, theirs, what)
            if layer is not None:
                # With its gradients in place of its weights, the layer gives them in PyTorch's layout.
                gradients = dict(zip(names, results[start + len(wanted) :], strict=False))
                layer.load_state_dict(layer.state_dict() | gradients)
                theirs = twin.state_dict() | {name: p.grad for name, p in twin.named_parameters()}
                for name, ours in layer.state_dict("torch").items():
                    close(ours, theirs[name], (what, name))
