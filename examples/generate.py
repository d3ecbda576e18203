"""Write text with a published language model: python examples/generate.py "Why is basalt dark?".

With `--export FOLDER` the text comes from generate.c, a program that needs nothing but the files in that folder.
It needs the `torch` extra and `transformers`, and downloads SmolLM2 (270 MB).
"""

import argparse
import os
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import text_models
import torch
import transformers

import basalt_compile as bc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK = 128  # a longer prompt is read in pieces, which bounds the workspace


class Decoder(torch.nn.Module):
    """Takes in some more tokens, and gives the logits of the next."""

    def __init__(self, model: transformers.PreTrainedModel, room: int) -> None:
        super().__init__()
        config = model.config
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        self.model, self.cache = model, text_models.static_cache(self, config, room, heads, width)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids[None], cache=self.cache, logits_to_keep=1).logits[0, -1]


def import_decoder(model: transformers.PreTrainedModel, room: int) -> bc.Graph:
    """One graph serves a prompt and a single token."""
    return bc.from_torch(Decoder(model, room).eval(), torch.arange(2), dynamic_shapes=({0: "tokens"},))


def sampler(vocabulary: int, top_k: int, ends: list[int]) -> bc.Function:
    """A number between 0 and 1 picks one of the likeliest tokens. It also says whether that ends the text."""
    logits, temperature, chance = bc.input("logits", (vocabulary,)), bc.input("temperature", ()), bc.input("chance", ())
    scores, tokens = bc.top_k(logits, min(top_k, vocabulary))
    shares = bc.softmax((scores - scores[0]) / bc.maximum(temperature, 1e-30))
    token = tokens[(bc.cumsum(shares, 0)[:-1] < chance).sum()]
    return bc.compile([logits, temperature, chance], {"token": token, "ended": bc.equal(token, np.array(ends)).any()})


def generate(read: bc.Function, choose: bc.Function, prompt: list[int], most: int, temperature: float) -> Iterator[int]:
    read.reset_state()
    for _ in range(most):
        for start in range(0, len(prompt), CHUNK):
            logits = read(prompt[start : start + CHUNK])
        chosen = choose(logits, temperature, random.random())
        if chosen["ended"]:
            return
        prompt = [int(chosen["token"])]
        yield prompt[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--weights", default="int8", choices=("float32", "bfloat16", "int8", "int4"), help="format")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 always takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=40, help="the tokens to choose from")
    parser.add_argument("--tokens", type=int, default=200, help="the most to write")
    parser.add_argument("--room", type=int, default=2048, help="for the prompt's tokens and the answer's")
    parser.add_argument("--seed", type=int, default=random.randrange(2**31))
    parser.add_argument("--export", type=Path, metavar="FOLDER")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    else:
        prompt = tokenizer(args.prompt)["input_ids"]
    if not 0 < len(prompt) <= args.room:
        sys.exit(f"the prompt has {len(prompt)} tokens, and must have from 1 to {args.room} (--room)")
    most = min(args.tokens, args.room - len(prompt) + 1)

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    graph = import_decoder(model, args.room)
    read = bc.compile(graph if args.weights == "float32" else bc.quantize(graph, weights=args.weights))
    choose = sampler(model.config.vocab_size, args.top_k, np.ravel(model.generation_config.eos_token_id).tolist())
    pieces = text_models.token_bytes(tokenizer, model.config.vocab_size)

    if args.export:
        options = {"target": "native", "threads": max(os.cpu_count(), 2), "max_dims": {"tokens": min(CHUNK, args.room)}}
        bc.export({"read": read, "choose": choose}, args.export, name="model", **options)
        text_models.build(args.export, "generate", pieces)
        command = ["./generate", *map(str, (args.temperature, args.seed, most, *prompt))]
        subprocess.run(command, cwd=args.export, check=True)
    else:
        random.seed(args.seed)
        text_models.stream(generate(read, choose, prompt, most, args.temperature), pieces)


if __name__ == "__main__":
    main()
