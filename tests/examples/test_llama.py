import numpy as np
import pytest

from examples import char_transformer as example
from tests.support import needs_module

torch, transformers = needs_module("torch"), needs_module("transformers")

STEPS = 50
THEIR_NAMES = {
    "letters": "model.embed_tokens",
    "blocks": "model.layers",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "out_proj": "o_proj",
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def renamed(model):
    weights = model.state_dict("torch").items()
    return {".".join(THEIR_NAMES.get(x, x) for x in name.split(".")): torch.tensor(value) for name, value in weights}


@pytest.fixture
def _on_one_thread():
    """PyTorch's threads spin, and so crawl beside other tests."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("_on_one_thread")
def test_the_example_follows_the_llama_of_transformers_for_fifty_steps():
    letters, text = np.unique(list(example.read_text(None)), return_inverse=True)
    model = example.Llama(len(letters))
    config = transformers.LlamaConfig(
        vocab_size=len(letters),
        hidden_size=example.WIDTH,
        intermediate_size=example.HIDDEN,
        num_hidden_layers=example.BLOCKS,
        num_attention_heads=example.HEADS,
        num_key_value_heads=example.KV_HEADS,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
    )
    twin = transformers.LlamaForCausalLM(config)
    twin.load_state_dict(renamed(model))
    step, scheduler, average = example.prepare(model, STEPS)

    schedules, averages = torch.optim.lr_scheduler, torch.optim.swa_utils
    groups = [{"params": [x for x in twin.parameters() if x.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (2, 1)]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95))
    phases = [schedules.LinearLR(optimizer, 0.1, total_iters=5), schedules.CosineAnnealingLR(optimizer, STEPS - 5)]
    their_scheduler = schedules.SequentialLR(optimizer, phases, [5])
    their_average = averages.AveragedModel(twin, multi_avg_fn=averages.get_ema_multi_avg_fn(0.9))

    ours, theirs = [], []
    for number, (tokens, following) in enumerate(example.Excerpts(text, STEPS * example.ACCUMULATION), 1):
        ours.append(step(tokens, following)["loss"])
        loss = torch.nn.functional.cross_entropy(twin(torch.tensor(tokens)).logits.mT, torch.tensor(following))
        (loss / example.ACCUMULATION).backward()
        theirs.append(loss.item())
        if number % example.ACCUMULATION == 0:
            torch.nn.utils.clip_grad_norm_(twin.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            their_average.update_parameters(twin)
            their_scheduler.step()
            scheduler.step()
    np.testing.assert_allclose(ours, theirs, rtol=2e-5)
    assert ours[-1] < ours[0] / 3
    for name, value in renamed(average.module).items():
        np.testing.assert_allclose(value, their_average.module.state_dict()[name], atol=1e-4, err_msg=name)
