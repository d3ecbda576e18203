"""Published models as ONNX files, for the tests and the benchmark of importing."""

import warnings

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn


class Block(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 else [])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """With the names that timm's weights have."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.fc = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.Linear(512, 1000)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(before, after, after // before), Block(after, after, 1))
            for before, after in ((64, 64), (64, 128), (128, 256), (256, 512))
        )

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


class Logits(nn.Module):
    def __init__(self, language_model):
        super().__init__()
        self.language_model = language_model

    def forward(self, input_ids, attention_mask):
        return self.language_model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


class HiddenState(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, x):
        return self.encoder(x).last_hidden_state


def export(net, inputs, free, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(net.eval(), inputs, path, dynamo=True, dynamic_shapes=(free,) * len(inputs), verbose=False)
    return path


def dinov2():
    from transformers import AutoModel

    return HiddenState(AutoModel.from_pretrained("facebook/dinov2-small"))


def whisper():
    from transformers import AutoModel

    return HiddenState(AutoModel.from_pretrained("openai/whisper-tiny").encoder)


def minilm(folder):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def resnet18(folder):
    net = ResNet18()
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return export(net, (torch.zeros(2, 3, 224, 224),), {0: "batch"}, folder / "resnet18.onnx")


def distilgpt2(folder):
    from transformers import AutoModelForCausalLM

    net = Logits(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    inputs = tuple(torch.ones(2, 8, dtype=torch.int64) for _ in range(2))
    return export(net, inputs, {0: "batch", 1: "length"}, folder / "distilgpt2.onnx")
