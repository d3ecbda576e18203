"""The examples that write text, on small random models in folders of their own."""

import runpy
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT, needs_module

torch, transformers = needs_module("torch"), needs_module("transformers")
LETTERS = [chr(code) for code in range(ord("!"), ord("~") + 1)]
WHISPER_TOKENS = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


@pytest.fixture
def run(monkeypatch, capfd):
    """Runs an example in this process, which has imported PyTorch already, and gives what it printed."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    torch.manual_seed(0)

    def printed(name, *arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capfd.readouterr().out

    return printed


def vocabulary(special):
    return {text: token for token, text in enumerate([*LETTERS, "Ġ", *special])}


def test_generating_gives_the_tokens_of_transformers(run, tmp_path):
    tokenizer = transformers.GPT2Tokenizer(vocabulary(["<|endoftext|>"]), merges=[])
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.5, eos_token_id=len(tokenizer) - 1, **sizes
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), "Lava cools. " * 12  # more than one chunk
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    written = model.generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1] :]
    wanted = tokenizer.decode(written, skip_special_tokens=True) + "\n"
    assert len(set(wanted)) > 8

    arguments = prompt, "--model", tmp_path, "--weights", "float32", "--room", 170, "--tokens", 24, "--temperature", 0
    assert run("generate.py", *arguments) == wanted
    assert run("generate.py", *arguments, "--export", tmp_path / "c") == wanted

    def from_c(*arguments):
        return subprocess.run(["./generate", *map(str, arguments)], cwd=tmp_path / "c", capture_output=True, text=True)

    first, again, other = (from_c(2, seed, 24, 5, 6).stdout for seed in (1, 1, 2))
    assert first == again != other
    assert "the cache is full" in from_c(0, 0, 1, *[5] * 171).stderr


def test_sampling_follows_the_shares_of_the_likeliest_tokens(run):
    choose = runpy.run_path(str(ROOT / "examples" / "generate.py"))["sampler"](5, 3, [4, 0])
    logits = np.log([0.5, 1, 1e-3, 9, 16])
    chosen = [choose(logits, 2, chance) for chance in (np.arange(80) + 0.5) / 80]
    assert np.bincount([each["token"] for each in chosen]).tolist() == [0, 10, 0, 30, 40]
    assert all(each["ended"] == (each["token"] == 4) for each in chosen)
    assert choose(logits, 0, 1)["token"] == 4


def test_transcribing_gives_the_tokens_of_transformers(run, tmp_path, rng):
    wavfile = needs_module("scipy.io").wavfile
    tokenizer = transformers.WhisperTokenizer(vocabulary(WHISPER_TOKENS), [], additional_special_tokens=WHISPER_TOKENS)
    features = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    end, start, english, task, no_times = tokenizer.convert_tokens_to_ids(WHISPER_TOKENS)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), end),
        vocab_size=len(tokenizer),
        num_mel_bins=16,
        d_model=32,
        max_source_positions=50,
        max_target_positions=20,
        init_std=0.5,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=end,
        decoder_start_token_id=start,
        no_timestamps_token_id=no_times,
        is_multilingual=True,
        lang_to_id={"<|en|>": english},
        task_to_id={"transcribe": task},
        suppress_tokens=[*range(0, 40, 3), start, english, task, no_times],
        begin_suppress_tokens=[*range(40, 90), end],
        max_length=20,
    )
    for part in (model, transformers.WhisperProcessor(features, tokenizer)):
        part.save_pretrained(tmp_path)
    samples = rng.integers(-3000, 3000, 24000, np.int16)  # a window and a half
    wavfile.write(tmp_path / "sound.wav", 16000, np.stack([samples + 7, samples - 7], 1))
    heard = features([samples[:16000] / 2**15, samples[16000:] / 2**15], sampling_rate=16000, return_tensors="pt")
    written = model.generate(heard["input_features"], language="en", task="transcribe")
    wanted = "".join(tokenizer.batch_decode(written, skip_special_tokens=True)) + "\n"
    assert len(set(wanted)) > 3

    arguments = tmp_path / "sound.wav", "--model", tmp_path
    assert run("transcribe.py", *arguments) == wanted
    assert run("transcribe.py", *arguments, "--export", tmp_path / "c") == wanted

    wavfile.write(tmp_path / "slow.wav", 8000, samples)
    for name, message in (("sound.wav", ""), ("slow.wav", "at 8000 Hz: convert it"), ("config.json", "not a WAV")):
        done = subprocess.run(["./transcribe", tmp_path / name], cwd=tmp_path / "c", capture_output=True, text=True)
        assert message in done.stderr
        assert done.stdout == ("" if message else wanted)
