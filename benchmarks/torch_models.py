"""PyTorch models with seeded weights, for the GPU benchmark."""

import functools
import warnings
from pathlib import Path

import numpy as np
import torch
import torchvision
from torch import nn
from torch.fx.experimental.optimization import fuse

WORDS, TOKENS, WIDTH, HEADS, LAYERS = 30522, 128, 384, 12, 6  # the shape of all-MiniLM-L6-v2


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.dense = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = (
            each(x).reshape(-1, TOKENS, HEADS, WIDTH // HEADS).transpose(1, 2)
            for each in (self.query, self.key, self.value)
        )
        attended = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2)
        x = self.first_norm(x + self.output(attended.reshape(-1, TOKENS, WIDTH)))
        return self.second_norm(x + self.dense(x))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = (
            nn.Embedding(WORDS, WIDTH),
            nn.Parameter(torch.randn(TOKENS, WIDTH)),
        )
        self.layers = nn.Sequential(nn.LayerNorm(WIDTH), *(EncoderLayer() for _ in range(LAYERS)))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.layers(self.words(tokens) + self.places)


def _image_model(name: str) -> nn.Module:
    """Untrained, its activations would fade to nothing or grow beyond float16.

    So each batch norm is set to scale what reaches it to about 1, and is then folded.
    """
    model = torchvision.models.get_model(name).eval()

    def calibrate(norm: nn.BatchNorm2d, inputs: tuple[torch.Tensor]) -> None:
        norm.running_var.fill_(inputs[0].square().mean())
        norm.weight.uniform_(0.8, 1.2)
        norm.bias.normal_(0, 0.1)

    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]
    hooks = [each.register_forward_pre_hook(calibrate) for each in norms]
    model(torch.from_numpy(example(name, 1)))
    for hook in hooks:
        hook.remove()
    return fuse(model)


MODELS = {"mobilenet_v2": _image_model, "resnet50": _image_model, "minilm": lambda _: Encoder()}


@functools.cache
@torch.no_grad()
def make(name: str) -> nn.Module:
    torch.manual_seed(0)
    return MODELS[name](name).eval()


def example(name: str, batch: int) -> np.ndarray:
    random = np.random.default_rng(batch)
    if name == "minilm":
        return random.integers(0, WORDS, (batch, TOKENS))
    return random.standard_normal((batch, 3, 224, 224), np.float32)


def export(module: nn.Module, x: np.ndarray, file: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(module, (torch.from_numpy(x),), file, opset_version=17, dynamo=False)
