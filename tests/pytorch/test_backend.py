import copy

import pytest

import basalt_compile as bc
from tests.pytorch.checking import assert_close, module, torch

nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


def compiled(model, **options):
    return torch.compile(model, backend="basalt", fullgraph=True, **options)


def assert_trains_alike(net, batches, **options):
    twin = copy.deepcopy(net)
    runs = [
        (compiled(net, **options), torch.optim.SGD(net.parameters(), 0.1)),
        (twin, torch.optim.SGD(twin.parameters(), 0.1)),
    ]
    for x in batches:
        losses = []
        for model, optimizer in runs:
            optimizer.zero_grad()
            losses.append(model(x).sin().mean())
            losses[-1].backward()
            optimizer.step()
        assert_close(*losses)
    assert_close([*net.state_dict().values()], [*twin.state_dict().values()])


def test_a_convolutional_network_trains_at_changing_batch_sizes():
    net = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3)
    )
    counter = torch._dynamo.utils.counters["stats"]
    before = counter["unique_graphs"]
    assert_trains_alike(net, [torch.randn(batch, 2, 8, 8) for batch in (4, 5, 7, 3)])
    assert counter["unique_graphs"] - before == 2


def test_a_transformer_trains_with_every_size_free():
    net = nn.Sequential(nn.Embedding(9, 8, padding_idx=0), nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True))
    assert_trains_alike(net, [torch.randint(9, shape) for shape in ((3, 5), (4, 6))], dynamic=True)


def test_attention_that_is_spelled_out_saves_no_scores():
    def attend(q):
        return (q @ q.mT / 2).softmax(-1) @ q

    q, saved = torch.randn(2, 3, 7, 4, requires_grad=True), []
    function = compiled(attend)
    function(q)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        y = function(q)
    assert saved == [q.shape]
    assert_close(*(torch.autograd.grad(each.sin().sum(), q) for each in (y, attend(q))))


def test_a_transformer_infers():
    net, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False, False, False]])

    def function(x):
        return net(x, src_key_padding_mask=padding), *net.self_attn(x, x, x, attn_mask=torch.ones(3, 3).triu(1).bool())

    with torch.no_grad():
        assert_close(compiled(function)(x), function(x))


def test_dropout_follows_pytorchs_seed_and_its_backward_has_the_same_mask():
    drop, x = compiled(lambda x: F.dropout(x, 0.25) + 0 * F.dropout(x, 0.5)), torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    first, second = drop(x), drop(x)
    torch.manual_seed(1)
    assert torch.equal(drop(x), first)
    assert not torch.equal(first, second)
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_writes_views_and_layouts_are_pytorchs():
    def function(x, table):
        table[1:].mul_(2)
        y = (x * 3).t()
        return y, y[0], table[0], x.shape[0] + 1

    found, wanted = ([torch.arange(6.0).view(2, 3).t(), torch.ones(3, 2)] for _ in range(2))
    for run, tensors in ((compiled(function), found), (function, wanted)):
        *results, count = run(*tensors)
        results[1].add_(10), results[2].zero_()
        tensors += [*results, torch.tensor([count, *results[0].stride()])]
    assert_close(found, wanted)


def test_tensors_are_not_copied(monkeypatch):
    seen, call = [], bc.Function.__call__

    def spy(self, *arrays):
        results = call(self, *arrays)
        seen.extend(array.ctypes.data for array in (*arrays, *results.values()) if array.flags.c_contiguous)
        return results

    monkeypatch.setattr(bc.Function, "__call__", spy)
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    y = compiled(torch.tanh)(x)
    assert seen == [x.data_ptr(), y.data_ptr()]


def test_gradients_stop_and_turn_as_in_pytorch():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(context, g):
            return -g * context.saved_tensors[0]

    def function(a, b, c):
        with torch.no_grad():
            scale = a * b
        return (
            Reverse.apply(a * 2) * scale + torch.utils.checkpoint.checkpoint(torch.sin, a, use_reentrant=False),
            c * 2,
            scale,
        )

    given = [torch.randn(5, requires_grad=True) for _ in range(3)]
    found, wanted = compiled(function)(*given), function(*given)
    assert [y.requires_grad for y in found] == [True, True, False]
    gradients = [torch.autograd.grad(outputs[0].sum(), given, allow_unused=True) for outputs in (found, wanted)]
    assert_close(gradients[0][0], gradients[1][0])
    assert gradients[0][2] is None


def test_floats_that_change_are_followed():
    function = compiled(lambda x, scale, eps: F.layer_norm(x * scale, (4,), eps=eps))
    x = torch.randn(2, 4)
    for scale, eps in ((1.5, 0.1), (2.5, 0.2), (3.5, 0.2), (3.5, 0.4)):
        assert_close(function(x, scale, eps), F.layer_norm(x * scale, (4,), eps=eps))


def test_a_graph_that_breaks_inside_no_grad():
    def forward(self, x):
        y = self.a(x)
        with torch.no_grad():
            z = y * 2
            torch._dynamo.graph_break()
            z = z * self.a.bias
        return y * z

    net, x = module(forward, a=nn.Linear(3, 3)), torch.randn(2, 3)
    found, wanted = (
        torch.autograd.grad(run(x).sum(), net.a.bias) for run in (torch.compile(net, backend="basalt"), net)
    )
    assert_close(found, wanted)


def test_what_cannot_be_compiled_raises():
    with pytest.raises(Exception, match=r"linalg_svdvals at .*test_backend.py"):
        torch.compile(lambda x: torch.linalg.svdvals(x) * 2, backend="basalt")(torch.randn(3, 3))
    with pytest.raises(Exception, match="no option but 'threads'"):
        compiled(torch.sin, mode="max-autotune")(torch.randn(3))
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(bc.UnsupportedError, match="second derivatives"):
        torch.autograd.grad(compiled(torch.cos)(x).sum(), x, create_graph=True)
    with pytest.raises(bc.UnsupportedError, match="shares memory"):
        compiled(lambda a, b: a.add_(1) + b)(*[x.detach()[at:][:2] for at in (0, 1)])


def test_a_module_in_bfloat16_is_imported_and_trained():
    net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.RMSNorm(16), torch.nn.GELU()).bfloat16()
    x, twin = torch.randn(5, 8).bfloat16(), copy.deepcopy(net)
    found, wanted = compiled(twin)(x), net(x)
    for y in (found, wanted):
        y.sum().backward()
    torch.testing.assert_close(found, wanted, rtol=0.02, atol=0.02)
    torch.testing.assert_close(twin[0].bias.grad, net[0].bias.grad, rtol=0.05, atol=0.1)

    graph = bc.from_torch(net, (x,), trainable=True)
    assert {weight.dtype.name for weight in graph.parameters()} == {"bfloat16"}
    torch.testing.assert_close(torch.tensor(bc.compile(graph)(x).astype("f")).bfloat16(), found.detach())
    twin[0].reset_parameters()
    bc.copy_to_torch(graph, twin)
    assert torch.equal(twin[0].weight, net[0].weight)
