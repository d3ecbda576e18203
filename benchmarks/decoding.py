"""A language model beside llama.cpp: tokens a second, and how far its predictions are from float32's."""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import basalt_compile as bc
from benchmarks import tables

ROOM, READ, WRITTEN, JUDGED = 2048, 128, 64, 256  # tokens
THREADS, ROUNDS = 2, 9
PEER_FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def write_gguf(model, path, weights):
    """As llama.cpp's own tools would write it: they keep an embedding that is also the output layer in Q8_0."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for name, parameter in model.named_parameters():
        array = parameter.detach().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not the halves of a head
            array = array.reshape(-1, 2, config.head_dim // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        tied = "embed_tokens" in name and config.tie_word_embeddings
        kind = gguf.GGMLQuantizationType["F32" if array.ndim == 1 else "Q8_0" if tied else PEER_FORMATS[weights]]
        for theirs, ours in GGUF_NAMES.items():
            name = name.replace(theirs, ours)
        writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_models(name, folder):
    """Each engine's files; the text's tokens, and the float32 model's logits for them."""
    import torch
    import transformers

    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    import generate

    model = transformers.AutoModelForCausalLM.from_pretrained(name or generate.MODEL, dtype=torch.float32)
    text = " ".join(topics["execmodel"].split())  # prose from Python's manual
    ids = transformers.AutoTokenizer.from_pretrained(name or generate.MODEL)(text)["input_ids"][:JUDGED]
    with torch.no_grad():
        np.savez(folder / "text.npz", ids=ids, logits=model(torch.tensor([ids])).logits[0].numpy())
    graph = generate.import_decoder(model, ROOM)
    for weights in PEER_FORMATS:
        bc.save(folder / f"{weights}.basalt", bc.quantize(graph, weights=weights))
        write_gguf(model, folder / f"{weights}.gguf", weights)


def start_basalt(folder, weights):
    global read, reset
    read = bc.compile(bc.load(folder / f"{weights}.basalt"), threads=THREADS)
    reset = read.reset_state


def start_peer(folder, weights, flash):
    import llama_cpp

    global read, reset
    threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
    llama = llama_cpp.Llama(str(folder / f"{weights}.gguf"), n_ctx=ROOM, flash_attn=flash, verbose=False, **threads)
    reset = llama.reset

    def read(ids):
        llama.eval(ids.tolist())
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),))


def turn(ids):
    """The seconds for a prompt, and for the tokens after it."""
    reset()
    start = time.perf_counter()
    read(ids[:READ])
    middle = time.perf_counter()
    for at in range(READ, READ + WRITTEN):
        read(ids[at : at + 1])
    return middle - start, time.perf_counter() - middle


def divergence(folder):
    """The mean Kullback-Leibler divergence. The first quarter of the text is read as a prompt, and the rest singly."""
    from scipy.special import log_softmax

    text, first = np.load(folder / "text.npz"), JUDGED // 4
    reset()
    found = log_softmax([read(ids).astype(float) for ids in np.split(text["ids"], range(first, JUDGED))], 1)
    wanted = log_softmax(text["logits"][first - 1 :].astype(float), 1)
    return (np.exp(wanted) * (wanted - found)).sum(1).mean()


def process(stack, *start):
    spawn = multiprocessing.get_context("spawn")
    return stack.enter_context(ProcessPoolExecutor(1, spawn, start[0] if start else None, start[1:]))


def row(folder, weights):
    ids = np.load(folder / "text.npz")["ids"]
    with ExitStack() as stack:
        engines = [process(stack, start_basalt, folder, weights)]
        engines += [process(stack, start_peer, folder, weights, flash) for flash in (False, True)]
        ours, theirs, _ = (engine.submit(divergence, folder).result() for engine in engines)
        turns = [[engine.submit(turn, ids).result() for engine in engines] for _ in range(ROUNDS)]
    cells = [f"{weights}, {PEER_FORMATS[weights]}"]
    for part, count in enumerate((READ, WRITTEN)):
        basalt, *peers = (count / statistics.median(each[number][part] for each in turns) for number in range(3))
        cells += [f"{basalt:.0f}", f"{max(peers):.0f}", tables.ratio(basalt, max(peers))]
    return [*cells, f"{ours:.4f}", f"{theirs:.4f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="*", default=list(PEER_FORMATS))
    parser.add_argument("--model", help="a Llama on Hugging Face, or a folder")
    parser.add_argument("--folder", type=Path, help="keeps the converted models for the next run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or Path(temporary)
        if not (folder / "text.npz").exists():
            folder.mkdir(exist_ok=True)
            with ExitStack() as stack:
                process(stack).submit(write_models, args.model, folder).result()
        speeds = [cell for part in ("reads", "writes") for cell in (f"Basalt {part}", "llama.cpp", "ratio")]
        tables.header("weights", *speeds, "divergence", "llama.cpp's")
        for weights in args.weights:
            tables.row(*row(folder, weights))


if __name__ == "__main__":
    main()
