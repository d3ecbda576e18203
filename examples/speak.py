"""Speak with a Piper voice, as published: python examples/speak.py [speech.wav [phoneme ids...]].

It needs the `onnx` extra and huggingface_hub, and downloads 64 MB the first time. The model predicts how long each
phoneme lasts, so the length of its output depends on data.
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import basalt_compile as bc

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = "həlˈoʊ wˈɜːld, ðɪs ɪz bˈæsɔːlt."


def main() -> None:
    path, *given = sys.argv[1:] or ["speech.wav"]
    config = json.loads(Path(hf_hub_download(VOICES, f"{VOICE}.json")).read_text(encoding="utf-8"))
    speak = bc.compile(bc.from_onnx(hf_hub_download(VOICES, VOICE)))

    # A voice expects marks for the start and the end, and a blank between any two phonemes.
    marked = "_".join(f"^{PHONEMES}$")
    ids = [int(text) for text in given] or [number for sign in marked for number in config["phoneme_id_map"][sign]]
    scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    samples = speak([ids], [len(ids)], scales).ravel()

    rate = config["audio"]["sample_rate"]
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, rate, len(samples), "NONE", ""))
        file.writeframes(np.rint(samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())
    print(f"Wrote {len(samples) / rate:.1f} seconds to {path}")


if __name__ == "__main__":
    main()
