import copy
import types

import numpy as np
import pytest

import basalt_compile as bc
from tests.exporting.building import loaded
from tests.pytorch.checking import assert_alike, assert_close, module, torch
from tests.support import writes_in_place

nn, F = torch.nn, torch.nn.functional


def streaming():
    def forward(self, x, place):
        before = self.last
        self.last, self.older = x * 1, self.last
        self.count += 1
        self.window[:, 1:] = self.window[:, :-1].clone()
        self.window[:, 0] = x
        self.cache[place[0] - 1, 1:] = 5
        self.cache.index_copy_(0, place, x[None])
        self.level.data = self.level * 0.5 + x
        self.plain.add_(x)
        return before, self.older + self.plain + self.level, self.window.sum(1) / self.count, self.cache * 1

    buffers = {"last": torch.ones(3), "older": torch.zeros(3), "count": torch.tensor(0), "level": torch.ones(3)}
    net = module(forward, window=torch.zeros(3, 4), cache=torch.zeros(5, 3), **buffers)
    net.plain = torch.arange(3.0)
    return net


def calls(count):
    return [(torch.randn(3), torch.tensor([index % 5])) for index in range(count)]


def test_buffers_are_carried_saved_reset_and_copied_back(tmp_path):
    net, inputs = streaming(), calls(4)
    untouched = copy.deepcopy(net)
    graph = bc.from_torch(net, inputs[0])
    assert_close([*net.buffers(), net.plain], [*untouched.buffers(), untouched.plain], 0)
    function = bc.compile(graph)
    wanted = [[y.clone() for y in net(*call)] for call in inputs]
    for call, results in zip(inputs[:2], wanted, strict=False):
        assert_close(function(*call), results)
    bc.save(tmp_path / "model.basalt", function)
    for each in (function, bc.load(tmp_path / "model.basalt")):
        assert_close(each(*inputs[2]), wanted[2])
        each.reset_state()
        assert_close([each(*call) for call in inputs], wanted)
    bc.copy_to_torch(graph, untouched)
    assert_close([*untouched.buffers(), untouched.plain], [*net.buffers(), net.plain])
    with pytest.raises(bc.ParameterError, match=r"out of range|assertion"):
        function(inputs[0][0], [5])


def test_a_model_with_state_cannot_be_applied_twice_in_one_function():
    graph = bc.from_torch(module(lambda self, x: self.total.add_(x) * 1, total=torch.ones(2)), torch.zeros(2))
    with pytest.raises(bc.GraphError, match="applied twice"):
        bc.compile(graph.inputs, graph(graph(*graph.inputs)))


def test_an_export_carries_the_state(tmp_path):
    net = module(lambda self, x: self.total.add_(x) * 1, total=torch.ones(2))
    folder = bc.compile(bc.from_torch(net, torch.zeros(2))).export(tmp_path, name="total")
    model = loaded(folder, "total")()
    assert [model.run(np.ones(2, np.float32))[0] for _ in range(2)] == [2, 3]


@pytest.mark.parametrize("form", ["plain", "decomposed", "file"])
def test_an_exported_program_has_state_and_both_modes(form, tmp_path):
    def forward(self, x):
        self.total += x.sum(0)
        return self.drop(self.norm(x)) + self.total

    net, x = module(forward, total=torch.zeros(3), norm=nn.BatchNorm1d(3), drop=nn.Dropout(1.0)), torch.randn(4, 3)
    program = torch.export.export(net, (x,), dynamic_shapes=({0: torch.export.Dim("rows", max=9)},))
    if form == "file":
        torch.export.save(program, tmp_path / "net.pt2")
        program = tmp_path / "net.pt2"
    graph = bc.from_torch(program.run_decompositions() if form == "decomposed" else program)
    for training in (True, False):
        function = bc.compile(graph, training=training)
        assert_close(function(x[:3].numpy()), net.train(training)(x[:3]))
    twin = module(forward, total=torch.zeros(3), norm=nn.BatchNorm1d(3))
    bc.copy_to_torch(graph, twin)
    assert_close([*twin.buffers()], [*net.buffers()])
    with pytest.raises(bc.ShapeError, match="x_0 <= 9"):
        function(np.zeros((10, 3)))


def test_writes_through_views_reach_all_that_share_the_memory():
    def forward(_, x):
        y = x * 2
        row, flat, turned = y[1], y.view(-1), y.t().reshape(-1)
        row.add_(1)
        y.t()[::2] *= 3
        y.diagonal().neg_()
        y[x > 1] = 7.0
        y.unsqueeze_(0)
        x.relu_()
        first, second = y.chunk(2, -1)
        torch.add(first, 1, out=second)
        return y, row, flat, turned, x

    assert_alike(module(forward), (torch.randn(3, 4),))


@pytest.mark.parametrize("start", [None, torch.zeros(2), 0])
def test_memory_in_a_plain_attribute_is_refused(start):
    def forward(self, x):
        self.memory = 1 + (x if self.memory is None else self.memory)
        return x * self.memory

    net = module(forward)
    net.memory = start
    with pytest.raises(bc.UnsupportedError, match=r"keeps memory from one call to the next.*register_buffer"):
        bc.from_torch(net, torch.zeros(2))
    assert net.memory is start


def test_memory_in_a_helper_object_is_refused():
    def forward(self, x):
        self.cache.past.append(x)
        return sum(self.cache.past)

    net = module(forward, cache=types.SimpleNamespace(past=[]))
    with pytest.raises(bc.UnsupportedError, match=r"keeps cache\.past"):
        bc.from_torch(net, torch.zeros(2))
    assert net.cache.past == []


def test_a_tensor_outside_the_module_is_state_too():
    count = torch.zeros(1)
    assert_alike(module(lambda _, x: count.add_(1) * x), *[(torch.ones(1),)] * 2)


def test_attributes_that_only_cache_or_record_are_left_as_they_were():
    def forward(self, x):
        if not hasattr(self, "table"):
            self.table = torch.arange(3.0)
        self.seen.append(x)
        return self.layer(x) + self.table

    net = module(forward, seen=(seen := []), layer=nn.utils.weight_norm(nn.Linear(3, 3)))
    graph, x = bc.from_torch(net, torch.zeros(3)), torch.randn(3)
    assert net.seen is seen
    assert not seen
    assert not hasattr(net, "table")
    assert_close(bc.compile(graph)(x.numpy()), net(x))


def test_a_buffer_that_grows_is_refused():
    def forward(self, x):
        self.past = torch.cat([self.past, x])
        return self.past.sum()

    with pytest.raises(bc.UnsupportedError, match="a state keeps its shape"):
        bc.from_torch(module(forward, past=torch.zeros(2)), torch.zeros(2))


def test_writes_into_buffers_are_in_place():
    def forward(self, x, places):
        start = places[0].item()
        self.copied.index_copy_(1, places, x)
        self.put[:, places] = x
        self.apart[torch.arange(2)[:, None], :, places] = x
        self.sliced[:, start : start + 2] = x
        self.sliced[..., places[1] : places[1] + 2, :] = 2 * x
        self.sliced[1, 8] = x[0, 0]
        for layer in range(2):
            self.stacked[layer].index_copy_(1, places, x)
            x = x + self.stacked[layer].sum(1, keepdim=True)
        return x + sum(buffer.sum() for buffer in self.buffers())

    shapes = dict.fromkeys(("copied", "put", "sliced"), (2, 10, 3)) | {"apart": (2, 3, 10), "stacked": (2, 2, 5, 3)}
    net = module(forward, **{name: torch.zeros(shape) for name, shape in shapes.items()})
    step = bc.compile(bc.from_torch(net, (torch.zeros(2, 2, 3), torch.arange(2))))
    for first in (0, 3, 1):
        x, places = torch.randn(2, 2, 3), torch.arange(2) + first
        with pytest.raises(bc.ParameterError, match="out of range"):
            step(x.numpy(), [4, 5])
        assert_close(step(x.numpy(), places.numpy()), net(x, places))
    assert writes_in_place(step, 60)
