import copy
import io
import random

import numpy as np
import pytest

import basalt_compile as bc
from tests.pytorch.checking import assert_close, assert_same_gradients, module, torch

nn, F = torch.nn, torch.nn.functional


def test_steps_match_pytorchs_and_are_copied_back():
    def forward(self, ids):
        x = self.frozen(self.norm(self.words(ids).mT))
        return self.out(self.instance(x).mT * (2 if self.training else 3)).sin().mean()

    norms = {
        "norm": nn.BatchNorm1d(4),
        "frozen": nn.BatchNorm1d(4),
        "instance": nn.InstanceNorm1d(4, track_running_stats=True),
    }
    net = module(forward, words=nn.Embedding(7, 4), **norms, out=nn.Linear(4, 7)).train()
    net.out.weight = net.words.weight
    net.frozen.eval().requires_grad_(False)
    twin, batches = copy.deepcopy(net), [torch.randint(7, (batch, 5)) for batch in (3, 4, 2)]
    graph = bc.from_torch(net, batches[0], dynamic_shapes=({0: "batch"},), trainable=True)
    assert [part.training for part in net.modules()] == [part.training for part in twin.modules()]
    assert {x.name for x in graph.parameters()} == {name for name, x in net.named_parameters() if x.requires_grad}
    step, optimizer = (
        bc.compile(graph, optimizer=bc.optim.SGD(graph.parameters(), lr=0.1)),
        torch.optim.SGD(twin.parameters(), 0.1),
    )
    for ids in batches:
        optimizer.zero_grad()
        (loss := twin(ids)).backward()
        optimizer.step()
        assert_close(step(ids.numpy()), loss)
    graph.reset_state()  # which leaves what was learned
    assert_close(bc.compile(graph)(ids.numpy()), twin.eval()(ids))
    bc.copy_to_torch(graph, net)
    assert_close([*net.state_dict().values()], [*twin.state_dict().values()])
    assert net.out.weight is net.words.weight


def test_dropout_follows_the_mode_unless_its_module_is_pinned():
    def forward(self, x):
        return self.free(x), self.planes(x), self.pinned(x), F.dropout(x, 0.5)

    net = module(forward, free=nn.Dropout(0.25), planes=nn.Dropout1d(0.5), pinned=nn.Dropout(0.5).eval())
    x = np.ones((30, 40, 2), np.float32)
    graph = bc.from_torch(net, x)
    for training, shares in ((True, [0.25, 0.5, 0, 0.5]), (False, [0, 0, 0, 0.5])):
        function = bc.compile(graph, training=training)
        results = function(x)
        assert [(y == 0).mean() for y in results] == pytest.approx(shares, abs=0.05)
        assert [y.mean() for y in results] == pytest.approx([1] * 4, abs=0.1)
        assert (results[1][..., 0] == results[1][..., 1]).all()
        assert (function(x)[3] != results[3]).any()


def test_both_modes_share_all_but_what_differs():
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 3))
    nodes = bc.graph.walk.ordered(bc.from_torch(net, torch.zeros(2, 3))._output_nodes)
    assert sum(node.op.name == "matmul" for node in nodes) == 2


@pytest.mark.parametrize(
    ("in_training", "reason"),
    [
        (lambda x: x * 2 if torch.rand([]) < 0.5 else x, "depends on data"),
        (lambda x: x * random.random(), "random generator"),
        (lambda x: (x, x), "its outputs are then"),
    ],
)
def test_a_model_that_cannot_train_still_infers(in_training, reason):
    graph = bc.from_torch(module(lambda self, x: in_training(x) if self.training else x + 1).train(), torch.zeros(1))
    assert bc.compile(graph)([1]) == 2
    with pytest.raises(bc.UnsupportedError, match=f"cannot run in training mode: .*{reason}"):
        bc.compile(graph, training=True)([1])


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, limit):
        context.save_for_backward(x, weight)
        context.limit = limit
        return (x * weight).round()

    @staticmethod
    def backward(context, g):
        x, weight = context.saved_tensors
        return (-g * weight).clamp(-context.limit, context.limit), (g * x).sum(0), None


clipped = Clipped.apply


def test_gradients_stop_and_turn_as_in_pytorch_and_so_does_a_saved_copy():
    def forward(self, x):
        y = self.a(x)
        with torch.no_grad():
            scale = self.a(x).cos()
            y.clamp_(-0.3, 0.3)
        z = y * scale + x.data * x + clipped(x * 3, self.a.bias, 0.2)
        with torch.inference_mode():
            teacher = self.a(x)
        z = z * teacher.clone() + torch.fake_quantize_per_tensor_affine(x, 0.1, 1, -5, 5)
        z = z + torch.fake_quantize_per_channel_affine(x, torch.ones(4) / 8, torch.zeros(4).int(), 0, -5, 5)
        z[:, 0] = y[:, 1]
        z = torch.cond(x.sum() > 100, lambda z: (z - 100).sqrt(), lambda z: z * 2, (z,))
        return z + torch.utils.checkpoint.checkpoint(self.a, z, use_reentrant=True).detach() * z

    net, x, file = module(forward, a=nn.Linear(3, 3)), torch.randn(4, 3), io.BytesIO()
    bc.save(file, bc.from_torch(net, x, trainable=True))
    assert_same_gradients(net, x, bc.load(io.BytesIO(file.getvalue())))


def test_gradients_that_cannot_be_had_are_refused():
    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, g: torch.from_numpy(np.sign(g.tolist())))

    hooked = nn.Linear(2, 2).eval()
    hooked.register_full_backward_hook(lambda *_: None)
    for net, reason in ((module(lambda _, x: Opaque.apply(x)), "backward of Opaque"), (hooked, "backward hook")):
        graph = bc.from_torch(net, torch.zeros(2))
        with pytest.raises(bc.UnsupportedError, match=reason):
            bc.grad(graph.outputs[0].sum(), graph.inputs[0])


def test_recurrent_layers_have_pytorchs_gradients():
    layers = {
        "a": nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2),
        "b": nn.GRU(4, 3, batch_first=True),
        "c": nn.RNN(3, 2, bias=False, nonlinearity="relu"),
    }

    def forward(self, x):
        y, (h, c) = self.a(x)
        return self.c(self.b(y)[0])[0] + h[1] + c[2, :, :2]

    assert_same_gradients(module(forward, **layers).eval(), torch.randn(4, 2, 3))


def test_weights_are_chosen_and_copied_back_by_name():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).eval()
    net[1].weight = net[0].weight
    graph = bc.from_torch(net, torch.zeros(2), trainable=["1.weight", "1.bias"])
    assert [x.name for x in graph.parameters()] == ["0.weight", "1.bias"]
    with pytest.raises(bc.ParameterError, match="no floating-point weight named 'bias'"):
        bc.from_torch(net, torch.zeros(2), trainable="bias")
    other = nn.Sequential(nn.Linear(2, 2))
    before = other[0].weight.clone()
    with pytest.raises(bc.ParameterError, match=r"has no 1\.bias"):
        bc.copy_to_torch(graph, other)
    assert torch.equal(other[0].weight, before)
    net[1].weight = nn.Parameter(net[0].weight.t())
    with pytest.raises(bc.UnsupportedError, match="share memory"):
        bc.from_torch(net, torch.zeros(2), trainable=True)
