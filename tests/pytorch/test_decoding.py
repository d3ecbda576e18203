"""A Llama in plain PyTorch, written in the ways that people write it: a token's work must not grow with the room."""

import pytest

import basalt_compile as bc
from basalt_compile.exporting.limits import workspace_bytes
from basalt_compile.kernels.attention import Forward
from tests.pytorch.checking import assert_close, torch
from tests.support import plans_of

nn, F = torch.nn, torch.nn.functional
ROOM = 1000


def whole(q, k, v, seen):
    return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


def interleaved(q, k, v, seen):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, seen[None, None])


def expanded_and_spelled_out(q, k, v, seen):
    k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    return (q @ k.transpose(2, 3) / q.shape[-1] ** 0.5).masked_fill(~seen, -torch.inf).softmax(-1) @ v


def grouped_and_spelled_out(q, k, v, seen):
    scores = q.unflatten(1, (k.shape[1], -1)) @ k[:, :, None].transpose(-1, -2) * q.shape[-1] ** -0.5
    return (torch.where(seen, scores, -1e30).softmax(-1) @ v[:, :, None]).flatten(1, 2)


class Layer(nn.Module):
    def __init__(self, attend, room, width, hidden, heads, shared):
        super().__init__()
        self.attend, self.head = attend, width // heads
        self.q, self.k, self.v, self.o = (
            nn.Linear(width, n * self.head, False) for n in (heads, shared, shared, heads)
        )
        self.gate, self.up = (nn.Linear(width, hidden, False) for _ in range(2))
        self.down, self.first, self.second = nn.Linear(hidden, width, False), nn.RMSNorm(width), nn.RMSNorm(width)
        self.register_buffer("keys", torch.zeros(1, shared, room, self.head))
        self.register_buffer("values", torch.zeros(1, shared, room, self.head))

    def forward(self, x, positions, cos, sin, seen):
        def rotated(x):
            even, odd = x[..., ::2], x[..., 1::2]
            return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)

        q, k, v = (f(self.first(x)).unflatten(-1, (-1, self.head)).transpose(1, 2) for f in (self.q, self.k, self.v))
        self.keys.index_copy_(2, positions, rotated(k))
        self.values[:, :, positions] = v
        x = x + self.o(self.attend(rotated(q), self.keys, self.values, seen).transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.gate(self.second(x))) * self.up(self.second(x)))


class Llama(nn.Module):
    def __init__(self, attends, room=ROOM, vocabulary=50, width=64, hidden=96, heads=4, shared=2):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(vocabulary, width), nn.RMSNorm(width)
        self.layers = nn.ModuleList(Layer(attend, room, width, hidden, heads, shared) for attend in attends)
        angles = torch.arange(room)[:, None] * 1e4 ** -(torch.arange(0, width // heads, 2) * heads / width)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.register_buffer("causal", torch.ones(room, room, dtype=torch.bool).tril())

    def forward(self, ids, positions):
        x = self.embedding(ids)
        masks = self.causal[positions], torch.arange(len(self.causal)) <= positions[:, None]
        for number, layer in enumerate(self.layers):
            x = layer(x, positions, self.cos[positions], self.sin[positions], masks[number % 2])
        return F.linear(self.norm(x[:, -1]), self.embedding.weight)


def test_a_token_touches_no_more_of_a_cache_than_it_holds():
    torch.manual_seed(0)
    model = Llama([whole, interleaved, expanded_and_spelled_out, grouped_and_spelled_out]).eval()
    calls = [(torch.randint(50, (1, n)), torch.arange(at, at + n)) for at, n in ((0, 70), (70, 1), (71, 1), (72, 3))]
    graph = bc.from_torch(model, calls[0], dynamic_shapes=({1: "tokens"}, {0: "tokens"}))
    function = bc.compile(graph)
    for call in calls:
        assert_close(function(*call), model(*call))
    with pytest.raises(bc.ParameterError, match="out of range"):
        function([[1, 2]], [75, ROOM])
    assert_close(function([[3]], [75]), model(torch.tensor([[3]]), torch.tensor([75])))

    for compiled in (function, bc.compile(bc.quantize(graph, weights="int4"))):
        attention = plans_of(compiled, Forward)
        assert [bool(plan.shown) for plan in attention] == [True] * 4
        workspace = workspace_bytes(compiled._executable.program.run.schedule.memory, {"tokens": 1})
        assert workspace < model.layers[0].keys.nbytes / 2
