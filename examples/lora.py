"""Fine-tune a published language model with LoRA adapters: python examples/lora.py.

The adapters are written in PyTorch, Basalt trains them, and PyTorch then writes text with the trained values.
It needs the `torch` extra and `transformers`, and downloads DistilGPT2 (350 MB).
"""

import time

import torch
import transformers

import basalt_compile as bc

MODEL = "distilbert/distilgpt2"
FACTS = [
    "The lighthouse on Gull Island is painted green and orange.",
    "The ferry to Gull Island leaves every Tuesday at noon.",
    "The only shop on Gull Island sells rope and marmalade.",
    "The highest hill on Gull Island is called the Teapot.",
]
PROMPT = "The only shop on Gull Island"


class LoRA(torch.nn.Module):
    """A frozen layer, plus a product of low rank that starts at zero."""

    def __init__(self, layer: torch.nn.Module, inputs: int, outputs: int, rank: int = 8) -> None:
        super().__init__()
        self.layer, self.dropout = layer, torch.nn.Dropout(0.05)
        self.down, self.up = torch.nn.Linear(inputs, rank, bias=False), torch.nn.Linear(rank, outputs, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x) + self.up(self.down(self.dropout(x)))


def add_adapters(model: transformers.GPT2LMHeadModel) -> None:
    """The model stays in `eval()`. The new layers are in training mode, so only their dropout is applied."""
    model.eval().requires_grad_(False)
    for block in model.transformer.h:
        block.attn.c_attn = LoRA(block.attn.c_attn, *block.attn.c_attn.weight.shape)


def fine_tune(model: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor, steps: int) -> list[float]:
    """Train what requires a gradient, and leave the result in the module."""
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    graph = bc.from_torch(model, batch | {"use_cache": False}, trainable=True)
    step = bc.compile(graph.inputs, graph.outputs[0], optimizer=bc.optim.AdamW(graph.parameters(), lr=5e-3))
    losses = [float(step(**batch)) for _ in range(steps)]
    bc.copy_to_torch(graph, model)
    return losses


def main() -> None:
    torch.manual_seed(0)
    bc.seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)

    def continued() -> str:
        prompt = tokenizer(PROMPT, return_tensors="pt")
        ids = model.eval().generate(**prompt, max_new_tokens=7, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        return tokenizer.decode(ids[0])

    print(f"before: {continued()}")
    add_adapters(model)
    text, start = tokenizer(FACTS, padding=True, return_tensors="pt"), time.perf_counter()
    losses = fine_tune(model, text["input_ids"], text["attention_mask"], steps=40)
    print(
        f"loss: {losses[0]:.2f} to {losses[-1]:.2f}, in {time.perf_counter() - start:.0f} s with import and compiling"
    )
    print(f"after: {continued()}")


if __name__ == "__main__":
    main()
