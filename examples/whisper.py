"""Writes Whisper's published weights as two ONNX files, which take sound and give tokens.

The encoder includes the spectrogram, and gives the keys and values that the decoder attends to. So
a program in any language needs only to read the sound and to pick each token.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from examples import onnx_writer
from examples.onnx_writer import Writer, cache_names, caches, integers

REPOSITORY = "openai/whisper-tiny"
RATE = 16_000  # samples a second
WINDOW = 30 * RATE  # the samples that the encoder takes
FRAME, HOP = 400, 160  # of the spectrogram, in samples


def write_published() -> tuple[Path, Path]:
    """Downloads the weights and writes the encoder and the decoder, unless they are in build/."""
    encoder, decoder = (onnx_writer.FOLDER / f"whisper-{x}.onnx" for x in ("encoder", "decoder"))
    if not (encoder.exists() and decoder.exists()):
        weights = onnx_writer.published_weights(REPOSITORY)
        config = onnx_writer.published_json(REPOSITORY, "config.json")
        onnx_writer.save(WhisperWriter(weights, config).encoder(), encoder)
        onnx_writer.save(WhisperWriter(weights, config).decoder(vocabulary()["unspoken"]), decoder)
    return encoder, decoder


def vocabulary() -> dict[str, Any]:
    """Returns the tokens with a meaning of their own. Those of text are all below "end"."""
    config = onnx_writer.published_json(REPOSITORY, "generation_config.json")
    languages = config["lang_to_id"].values()
    return {
        "start": config["decoder_start_token_id"],
        "end": config["eos_token_id"],
        "first_language": min(languages),
        "last_language": max(languages),
        "transcribe": config["task_to_id"]["transcribe"],
        "no_timestamps": config["no_timestamps_token_id"],
        "unspoken": config["suppress_tokens"],  # such as brackets and musical notes
        "most_tokens": config["max_length"] // 2,
    }


def mel_filters(count: int) -> np.ndarray:
    """Returns triangles of equal area on Slaney's scale, which is logarithmic above 1 kHz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, count + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(FRAME, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    filters = [np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners]
    return np.array(filters, np.float32).T


class WhisperWriter(Writer):
    def __init__(self, weights: Mapping[str, np.ndarray], config: dict[str, Any]) -> None:
        super().__init__(weights)
        self.config, self.heads = config, config["decoder_attention_heads"]
        self.width, self.layers = config["d_model"] // self.heads, config["decoder_layers"]
        shape = [1, self.heads, config["max_source_positions"], self.width]
        names = (f"heard.{n}.{part}" for n in range(self.layers) for part in ("key", "value"))
        self.heard = dict.fromkeys(names, (np.float32, shape))

    def encoder(self) -> onnx.ModelProto:
        """From 30 seconds of "samples", to the keys and values for each layer of the decoder."""
        x = self.spectrogram("samples")
        for name, stride in (("model.encoder.conv1", 1), ("model.encoder.conv2", 2)):
            weights = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
            x = self.node("Gelu", self.node("Conv", x, *weights, pads=[1, 1], strides=[stride]))
        x = self.node("Transpose", x, perm=[0, 2, 1])
        x = self.node("Add", x, self.weight("model.encoder.embed_positions.weight"))
        for layer in range(self.config["encoder_layers"]):
            name = f"model.encoder.layers.{layer}"
            x = self.feed_forward(self.self_attention(x, name, {}), name)
        x = self.normalized(x, "model.encoder.layer_norm")
        for layer in range(self.layers):
            for part in ("key", "value"):
                name = f"model.decoder.layers.{layer}.encoder_attn.{part[0]}_proj"
                self.node("Identity", self.by_head(x, name), outputs=[f"heard.{layer}.{part}"])
        return self.model("encoder", {"samples": (np.float32, [WINDOW])}, self.heard)

    def decoder(self, unspoken: list[int]) -> onnx.ModelProto:
        """From one "token", what was heard and the caches, to "logits" and the longer caches."""
        table = self.weight("model.decoder.embed_tokens.weight")
        position = self.node("Shape", "past_key_values.0.key", start=2, end=3)
        place = self.node("Gather", self.weight("model.decoder.embed_positions.weight"), position)
        shared = self.constant(table)
        x = self.node("Add", self.node("Gather", shared, "token"), place)
        for layer in range(self.layers):
            name = f"model.decoder.layers.{layer}"
            x = self.self_attention(x, name, cache_names(layer))
            normal = self.normalized(x, f"{name}.encoder_attn_layer_norm")
            heard = f"heard.{layer}.key", f"heard.{layer}.value"
            x = self.node("Add", x, self.attention(normal, f"{name}.encoder_attn", *heard))
            x = self.feed_forward(x, name)
        x = self.node("Flatten", self.normalized(x, "model.decoder.layer_norm"))
        bias = np.zeros(len(table), np.float32)
        bias[unspoken] = -np.inf
        self.node("Gemm", x, shared, bias, transB=1, outputs=["logits"])

        past, present = caches(self.layers, self.heads, self.width)
        inputs = {"token": (np.int64, [1, 1]), **self.heard, **past}
        return self.model("decoder", inputs, {"logits": (np.float32, [1, len(table)]), **present})

    def spectrogram(self, samples: str) -> str:
        """Returns log-mel features of shape [1, bands, 3000], within 80 dB of the loudest."""
        padded = self.node("Pad", samples, integers(FRAME // 2, FRAME // 2 - HOP), mode="reflect")
        signal = self.node("Unsqueeze", padded, integers(0, 2))
        hann = np.hanning(FRAME + 1)[:-1].astype(np.float32)
        spectrum = self.node("STFT", signal, np.int64(HOP), hann)
        power = self.node("ReduceSumSquare", spectrum, integers(3), keepdims=0)
        bands = self.node("MatMul", power, mel_filters(self.config["num_mel_bins"]))
        logs = self.node("Log", self.node("Max", bands, np.float32(1e-10)))
        bels = self.node("Div", logs, np.float32(np.log(10)))
        bels = self.node("Max", bels, self.node("Sub", self.node("ReduceMax", bels), np.float32(8)))
        scaled = self.node("Div", self.node("Add", bels, np.float32(4)), np.float32(4))
        return self.node("Transpose", scaled, perm=[0, 2, 1])

    def self_attention(self, x: str, layer: str, cache: Mapping[str, str]) -> str:
        """The decoder reads one token at a time, so it needs no causal mask."""
        normal, name = self.normalized(x, f"{layer}.self_attn_layer_norm"), f"{layer}.self_attn"
        pair = [self.by_head(normal, f"{name}.{part}_proj") for part in "kv"]
        for number, (present, past) in enumerate(cache.items()):
            pair[number] = self.node("Concat", past, pair[number], axis=2, outputs=[present])
        return self.node("Add", x, self.attention(normal, name, *pair))

    def attention(self, x: str, name: str, keys: str, values: str) -> str:
        attended = self.node("Attention", self.by_head(x, f"{name}.q_proj"), keys, values)
        by_token = self.node("Transpose", attended, perm=[0, 2, 1, 3])
        return self.linear(self.node("Reshape", by_token, integers(0, 0, -1)), f"{name}.out_proj")

    def by_head(self, x: str, name: str) -> str:
        """Returns a projection of shape [1, heads, tokens, width]."""
        split = self.node("Reshape", self.linear(x, name), integers(0, 0, self.heads, self.width))
        return self.node("Transpose", split, perm=[0, 2, 1, 3])

    def feed_forward(self, x: str, layer: str) -> str:
        wide = self.linear(self.normalized(x, f"{layer}.final_layer_norm"), f"{layer}.fc1")
        return self.node("Add", x, self.linear(self.node("Gelu", wide), f"{layer}.fc2"))

    def linear(self, x: str, name: str) -> str:
        x = self.node("MatMul", x, self.weight(f"{name}.weight").T)
        return x if name.endswith("k_proj") else self.node("Add", x, self.weight(f"{name}.bias"))

    def normalized(self, x: str, name: str) -> str:
        weights = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        return self.node("LayerNormalization", x, *weights)
