"""Small `transformers` models through `from_torch`: python -m tests.pytorch.architectures [NAME ...].

Each is imported in training mode with its dropout at 0. It must give PyTorch's outputs at new batch sizes and a new
length, and PyTorch's losses and weights over three steps of SGD.
"""

import sys
import time
import traceback
import warnings

import torch
import transformers

import basalt_compile as bc
from tests.pytorch.checking import assert_close

ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = ENCODER | {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "tie_word_embeddings": True}
PAIR = {
    "d_model": 16,
    "vocab_size": 40,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
PAIR |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
IMAGE = ENCODER | {"image_size": 16, "patch_size": 4}
SOUND = ENCODER | {"conv_dim": (8, 8), "conv_kernel": (5, 3), "conv_stride": (3, 2), "num_conv_pos_embeddings": 4}
SOUND |= {"num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0, "classifier_proj_size": 8}


def tokens(batch, length):
    mask = (torch.arange(length) < length - torch.arange(batch)[:, None] % 3).long()
    return {"input_ids": torch.randint(3, 40, (batch, length)), "attention_mask": mask}


def language(batch, length):
    return tokens(batch, length) | {"labels": torch.randint(3, 40, (batch, length))}


def translation(batch, length):
    return language(batch, length) | {"decoder_input_ids": torch.randint(3, 40, (batch, length))}


def images(batch, length, side=16):
    return {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.randint(2, (batch,))}


def large_images(batch, length):
    return images(batch, length, 64)


def sounds(batch, length):
    return {"input_values": torch.randn(batch, 100), "labels": torch.randint(2, (batch,))}


def spectra(batch, length):
    return {"input_values": torch.randn(batch, 16, 12), "labels": torch.randint(2, (batch,))}


def speech(batch, length):
    ids = {name: torch.randint(3, 40, (batch, length)) for name in ("decoder_input_ids", "labels")}
    return {"input_features": torch.randn(batch, 8, 20), **ids}


# name: the class, how its inputs are drawn, and its configuration
ARCHITECTURES = {
    "bert": ("BertForMaskedLM", language, TEXT),
    "roberta": ("RobertaForMaskedLM", language, TEXT),
    "distilbert": (
        "DistilBertForMaskedLM",
        language,
        {"vocab_size": 40, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24},
    ),
    "albert": ("AlbertForMaskedLM", language, TEXT | {"embedding_size": 8}),
    "deberta-v2": (
        "DebertaV2ForMaskedLM",
        language,
        TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    ),
    "modernbert": (
        "ModernBertForMaskedLM",
        language,
        TEXT | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "gpt2": ("GPT2LMHeadModel", language, {"vocab_size": 40, "n_embd": 16, "n_layer": 2, "n_head": 2}),
    "gpt-neox": ("GPTNeoXForCausalLM", language, TEXT),
    "opt": ("OPTForCausalLM", language, TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    "llama": ("LlamaForCausalLM", language, DECODER),
    "qwen3": ("Qwen3ForCausalLM", language, DECODER),
    "mixtral": ("MixtralForCausalLM", language, DECODER | {"num_local_experts": 3, "num_hidden_layers": 1}),
    "gemma2": ("Gemma2ForCausalLM", language, DECODER | {"sliding_window": 4}),
    "t5": (
        "T5ForConditionalGeneration",
        translation,
        {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2},
    ),
    "bart": ("BartForConditionalGeneration", translation, PAIR),
    "vit": ("ViTForImageClassification", images, IMAGE),
    "dinov2": ("Dinov2ForImageClassification", images, IMAGE),
    "swin": (
        "SwinForImageClassification",
        images,
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    ),
    "convnext": (
        "ConvNextForImageClassification",
        images,
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_scale_init_value": 0.5},
    ),
    "resnet": (
        "ResNetForImageClassification",
        large_images,
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    ),
    "segformer": (
        "SegformerForImageClassification",
        large_images,
        {"num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [8, 16]},
    ),
    "whisper": ("WhisperForConditionalGeneration", speech, PAIR | {"num_mel_bins": 8, "max_source_positions": 10}),
    "wav2vec2": ("Wav2Vec2ForSequenceClassification", sounds, SOUND),
    "wavlm": ("WavLMForSequenceClassification", sounds, SOUND),
    "ast": (
        "ASTForAudioClassification",
        spectra,
        ENCODER | {"patch_size": 4, "frequency_stride": 4, "time_stride": 4, "max_length": 16, "num_mel_bins": 12},
    ),
}


def build(name):
    kind, draw, settings = ARCHITECTURES[name]
    kind = getattr(transformers, kind)
    config = kind.config_class(**settings)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    config.use_cache = False
    torch.manual_seed(0)
    return kind(config), draw


def check(name):
    model, draw = build(name)
    example, other = draw(2, 6), draw(3, 7)
    free = {
        key: ["batch", *("length" if a != b else None for a, b in zip(x.shape[1:], other[key].shape[1:], strict=True))]
        for key, x in example.items()
    }
    graph = bc.from_torch(model, example, dynamic_shapes=free, trainable=True)
    predict = bc.compile(graph.inputs, graph.outputs[:2])
    for inputs in (draw(5, 9), draw(1, 4)):
        assert_close(predict(**inputs), model.eval()(**inputs)[:2])
    step = bc.compile(graph.inputs, graph.outputs[0], optimizer=bc.optim.SGD(graph.parameters(), lr=0.05))
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.05)
    for _ in range(3):
        inputs = draw(3, 7)
        optimizer.zero_grad()
        (loss := model(**inputs).loss).backward()
        optimizer.step()
        assert_close(step(**inputs), loss)
    trained = [x.clone() for x in model.state_dict().values()]
    bc.copy_to_torch(graph, model)
    assert_close([*model.state_dict().values()], trained, 1e-3)


def main():
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or ARCHITECTURES:
        start = time.perf_counter()
        try:
            check(name)
        except Exception:
            print(f"failed  {name}\n{traceback.format_exc(limit=-2)}", flush=True)
        else:
            print(f"passed  {name}, in {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
