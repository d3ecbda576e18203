"""Search sentences by meaning with MiniLM in int8, as published: python examples/sentence_search.py [query].

It needs the `onnx` extra, huggingface_hub and tokenizers, and downloads 23 MB the first time.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import basalt_compile as bc

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Parcels usually arrive within three working days.",
    "To reset your password, follow the link on the sign-in page.",
    "We refund unused items that come back within a month.",
    "The shop is closed on public holidays.",
    "Invoices can be paid by card or by bank transfer.",
]


def main() -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    model = bc.from_onnx(hf_hub_download(MODEL, "onnx/model_quantized.onnx"))

    # The model gives a vector for each token. Pooling and scaling them joins the same compiled function.
    _, mask, _ = model.inputs
    pooled = (model.outputs[0] * bc.expand_dims(mask, -1)).sum(1)
    encode = bc.compile(model.inputs, pooled / bc.sqrt((pooled * pooled).sum(-1, keepdims=True)))

    def embed(texts: list[str]) -> np.ndarray:
        rows = tokenizer.encode_batch(texts)
        return encode([row.ids for row in rows], [row.attention_mask for row in rows], [row.type_ids for row in rows])

    query = " ".join(sys.argv[1:]) or "I cannot log in to my account"
    scores = embed(SENTENCES) @ embed([query])[0]
    print(query)
    for index in np.argsort(-scores)[:3]:
        print(f"  {scores[index]:.2f}  {SENTENCES[index]}")


if __name__ == "__main__":
    main()
