"""What the tests of PyTorch models share."""

import numpy as np

import basalt_compile as bc
from tests.support import needs_module

torch = needs_module("torch")


def module(forward, **parts):
    """A module in evaluation mode. A part that is a plain tensor becomes a buffer."""
    net = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        if type(part) is torch.Tensor:
            net.register_buffer(name, part)
        else:
            setattr(net, name, part)
    net.training = False
    return net


def assert_close(found, wanted, tolerance=1e-4):
    if isinstance(wanted, tuple | list):
        for pair in zip(found, wanted, strict=True):
            assert_close(*pair, tolerance)
        return
    found, wanted = (x.numpy(force=True) if torch.is_tensor(x) else np.asarray(x) for x in (found, wanted))
    scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * scale + 1e-6, strict=True)


def assert_alike(net, *calls, dynamic_shapes=None):
    """One compiled function gives the module's results for each tuple of inputs, in turn."""
    function = bc.compile(bc.from_torch(net, calls[0], dynamic_shapes=dynamic_shapes))
    for call in calls:
        assert_close(function(*[x.numpy() for x in call]), net(*[x.clone() for x in call]))
    return function


def assert_same_gradients(net, x, graph=None):
    """Those of the parameters, and of the input if it is of floats."""
    graph = graph or bc.from_torch(net, x, trainable=True)
    source = x.clone().requires_grad_(x.is_floating_point())
    y = net(source.clone())
    direction = torch.randn_like(y)
    theirs = {name: weight for name, weight in [*net.named_parameters(), ("input", source)] if weight.requires_grad}
    ours = {weight.name: weight for weight in graph.parameters()} | {"input": graph.inputs[0]}
    wanted = torch.autograd.grad(y, list(theirs.values()), direction, materialize_grads=True)
    gradients = bc.grad((graph.outputs[0] * direction.numpy()).sum(), [ours[name] for name in theirs])
    found = bc.compile(graph.inputs, [graph.outputs[0], *gradients], training=True)(x.numpy())
    assert_close(found, [y, *wanted])
