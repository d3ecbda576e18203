import runpy

from tests.pytorch.checking import torch
from tests.support import ROOT, needs_module


def test_fine_tuning_learns_and_exports(tmp_path, monkeypatch, capsys):
    needs_module("sklearn")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "fine_tune.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    before, after = (float(line.split()[-1]) for line in lines if line.startswith("accuracy"))
    assert before < 0.6 < 0.85 < after
    assert list((tmp_path / "build" / "fine_tune").glob("*.c"))


def test_lora_trains_only_the_adapters_and_leaves_them_in_the_module():
    transformers = needs_module("transformers")
    example = runpy.run_path(str(ROOT / "examples" / "lora.py"))
    config = transformers.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3)
    model = transformers.GPT2LMHeadModel(config)
    example["add_adapters"](model)
    before, ids = {name: x.clone() for name, x in model.state_dict().items()}, torch.randint(20, (2, 6))
    losses = example["fine_tune"](model, ids, torch.ones_like(ids), steps=60)
    changed = [name for name, x in model.state_dict().items() if not torch.equal(x, before[name])]
    assert changed == [f"transformer.h.0.attn.c_attn.{part}.weight" for part in ("down", "up")]
    assert model.eval()(ids, labels=ids).loss < 0.7 * losses[0]
