"""Write down what is said in a WAV file, with Whisper: python examples/transcribe.py speech.wav.

With `--export FOLDER` the text comes from transcribe.c, a program that needs nothing but the files in that folder.
It needs the `torch` extra and `transformers`, and downloads Whisper's smallest model (150 MB).
"""

import argparse
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import text_models
import torch
import transformers
from scipy import signal
from scipy.io import wavfile

import basalt_compile as bc

MODEL = "openai/whisper-tiny"


class Listener(torch.nn.Module):
    """From a window of sound to the keys and values that each layer of the decoder attends to."""

    def __init__(self, model: transformers.PreTrainedModel, features: transformers.WhisperFeatureExtractor) -> None:
        super().__init__()
        self.model, self.hop = model, features.hop_length
        self.register_buffer("window", torch.hann_window(features.n_fft))
        self.register_buffer("filters", torch.tensor(features.mel_filters.T, dtype=torch.float32))

    def forward(self, sound: torch.Tensor) -> torch.Tensor:
        spectra = torch.stft(sound, len(self.window), self.hop, window=self.window, return_complex=True)
        power = torch.view_as_real(spectra).square().sum(-1)[:, :-1]
        levels = (self.filters @ power).clamp(min=1e-10).log10()
        heard = self.model.model.encoder((levels.maximum(levels.max() - 8)[None] + 4) / 4).last_hidden_state
        layers = [layer.encoder_attn for layer in self.model.model.decoder.layers]
        projected = [part(heard) for each in layers for part in (each.k_proj, each.v_proj)]
        return torch.stack([x.unflatten(-1, (layers[0].num_heads, -1)).transpose(1, 2) for x in projected])


class Decoder(torch.nn.Module):
    """Takes in some more tokens, and gives the likeliest next one of those that Whisper may write."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        config, rules, heads = model.config, model.generation_config, model.config.decoder_attention_heads
        room, width = config.max_target_positions, config.d_model // heads
        self.model, self.cache = model, text_models.static_cache(self, config, room, heads, width)
        for name, tokens in (("never", rules.suppress_tokens), ("not_first", rules.begin_suppress_tokens)):
            self.register_buffer(name, torch.isin(torch.arange(config.vocab_size), torch.tensor(tokens or [-1])))

    def forward(self, ids: torch.Tensor, heard: torch.Tensor) -> torch.Tensor:
        banned = self.never | (self.not_first & (self.cache.get_seq_length() == 0))
        crossed = transformers.StaticCache(config=self.model.config, max_cache_len=heard.shape[-2])
        for number, layer in enumerate(crossed.layers):
            layer.keys, layer.values = heard[2 * number], heard[2 * number + 1]
        cache = transformers.EncoderDecoderCache(self.cache, crossed)
        cache.is_updated = dict.fromkeys(range(len(crossed.layers)), True)
        # With its keys and values at hand, a layer only checks that there are encoder states.
        hidden = self.model.model.decoder(ids[None], encoder_hidden_states=heard, cache=cache, use_cache=True)[0]
        return self.model.proj_out(hidden[0, -1]).masked_fill(banned, -math.inf).argmax()


def read_sound(path: Path, rate: int) -> np.ndarray:
    """One channel at the model's rate, between -1 and 1."""
    try:
        given_rate, samples = wavfile.read(path)
    except (OSError, ValueError) as error:
        sys.exit(f"{path} cannot be read as a WAV file: {error}")
    sound = samples.astype(np.float32)
    if samples.dtype.kind != "f":
        half = 2 ** (8 * samples.itemsize - 1)
        sound = sound / half - (samples.dtype.kind == "u")
    return signal.resample_poly(sound.mean(1) if sound.ndim == 2 else sound, rate, given_rate)


def transcribe(listen: bc.Function, read: bc.Function, sound: np.ndarray, prompt: list[int], end: int, room: int):
    """The tokens of each window in turn."""
    (window,) = listen.graph.inputs[0].shape
    for piece in np.split(sound, range(window, len(sound), window)):
        heard, ids = listen(np.pad(piece, (0, window - len(piece)))), prompt
        read.reset_state()
        for _ in range(room - len(prompt)):
            if (token := int(read(ids, heard))) == end:
                break
            ids = [token]
            yield token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("sound", type=Path)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--language", default="en", help="the one that is spoken")
    parser.add_argument("--weights", default="float32", choices=("float32", "bfloat16", "int8", "int4"), help="format")
    parser.add_argument("--export", type=Path, metavar="FOLDER")
    args = parser.parse_args()

    processor = transformers.WhisperProcessor.from_pretrained(args.model)
    tokenizer, features = processor.tokenizer, processor.feature_extractor
    sound = read_sound(args.sound, features.sampling_rate)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(args.model, dtype=torch.float32).eval()
    if getattr(model.generation_config, "is_multilingual", True):
        tokenizer.set_prefix_tokens(language=args.language, task="transcribe")
    prompt, end, room = tokenizer.prefix_tokens, tokenizer.eos_token_id, model.config.max_target_positions

    listener = bc.from_torch(Listener(model, features).eval(), torch.zeros(features.n_samples))
    example = torch.tensor(prompt), torch.zeros(listener.outputs[0].shape)
    decoder = bc.from_torch(Decoder(model).eval(), example, dynamic_shapes=({0: "tokens"}, None))
    if args.weights != "float32":
        listener = bc.quantize(listener, weights=args.weights, exclude=["filters"])
        decoder = bc.quantize(decoder, weights=args.weights)
    listen, read = bc.compile(listener), bc.compile(decoder)
    pieces = text_models.token_bytes(tokenizer, model.config.vocab_size)

    if args.export:
        options = {"target": "native", "threads": max(os.cpu_count(), 2), "max_dims": {"tokens": len(prompt)}}
        bc.export({"listen": listen, "read": read}, args.export, name="model", **options)
        settings = {"RATE": features.sampling_rate, "PROMPT": ", ".join(map(str, prompt)), "END": end, "ROOM": room}
        (args.export / "settings.h").write_text("".join(f"#define {name} {x}\n" for name, x in settings.items()))
        text_models.build(args.export, "transcribe", pieces)
        wavfile.write(
            args.export / "sound.wav",
            features.sampling_rate,
            (sound * 2**15).clip(-(2**15), 2**15 - 1).round().astype("<i2"),
        )
        subprocess.run(["./transcribe", "sound.wav"], cwd=args.export, check=True)
    else:
        text_models.stream(transcribe(listen, read, sound, prompt, end, room), pieces)


if __name__ == "__main__":
    main()
