"""Sizes that depend on data."""

import copy

from tests.pytorch.checking import assert_alike, assert_close, assert_same_gradients, module, torch

nn = torch.nn


def test_selections_are_pytorchs():
    def forward(_, x, k):
        rows, total = x[k > 1], k.sum().item()
        changed = x.clone()
        changed[k > 0, 1] = 5.0
        changed[x > 1] = x[x > 1] * 2
        return (
            *(rows.softmax(0), rows @ rows.T, x[x > 0], x[:, x[0] > 0], x.masked_select(x[:, :1] < 0), changed),
            *(x.nonzero(), *torch.where(x > 0), *torch.unique(k, return_inverse=True, return_counts=True)),
            *(torch.unique((x > 0).long(), dim=0), x.repeat_interleave(k, 0), torch.bincount(k), x[: total - 4]),
            *(torch.arange(total), torch.ones(total, 2), torch.cat([rows, x])[1:], rows.new_ones(rows.shape[0] + 1)),
        )

    calls = [(torch.randn(n, 3), torch.randint(0, top, (n,))) for n, top in ((6, 4), (2, 1), (40, 4))]
    assert_alike(module(forward), *calls, dynamic_shapes=({0: "n"}, {0: "n"}))


def routed():
    def forward(self, x):
        chosen = x[:, 0] > 0
        return x.index_put([chosen], self.expert(x[chosen]).tanh())

    return module(forward, expert=nn.Linear(3, 3))


def test_gradients_pass_through_a_selection():
    assert_same_gradients(routed(), torch.randn(9, 3))


def test_the_backend_tells_its_backward_function_the_sizes():
    torch.compiler.reset()
    ours = module(lambda self, x: self.expert(x[x[:, 0] > 0]).tanh(), expert=nn.Linear(3, 3))
    theirs, compiled = copy.deepcopy(ours), torch.compile(ours, backend="basalt", fullgraph=True)
    for x in (torch.randn(9, 3), torch.rand(9, 3), -torch.rand(9, 3)):
        for net in (compiled, theirs):
            net(x).square().sum().backward()
        assert_close(ours.expert.weight.grad, theirs.expert.weight.grad)
