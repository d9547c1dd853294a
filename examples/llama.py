"""Writes a published language model of the Llama family as an ONNX file, with quantized weights.

The file has the operators that ONNX Runtime's own model builder uses, so other engines run it too.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from examples import onnx_writer
from examples.onnx_writer import Writer, cache_names, caches, integers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 32  # weights that share a scale


def write_published(repository: str = SMOLLM2, bits: int = 8) -> Path:
    """Downloads the weights and writes a file in build/, unless it is there already."""
    path = onnx_writer.FOLDER / f"{repository.partition('/')[2].lower()}-q{bits}.onnx"
    if not path.exists():
        config = onnx_writer.published_json(repository, "config.json")
        writer = LlamaWriter(onnx_writer.published_weights(repository), config, bits)
        onnx_writer.save(writer.language_model(), path)
    return path


def quantized(matrix: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bytes and scales of MatMulNBits. A block's largest weight stays exact."""
    blocks, middle = matrix.reshape(len(matrix), -1, BLOCK), 2 ** (bits - 1)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / -middle
    steps = np.rint(blocks / np.where(scales == 0, 1, scales))
    codes = np.clip(steps + middle, 0, 2 * middle - 1).astype(np.uint8)
    return codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4, scales[..., 0]


class LlamaWriter(Writer):
    def __init__(self, weights: Mapping[str, np.ndarray], config: dict[str, Any], bits: int):
        super().__init__(weights)
        self.config, self.bits = config, bits
        self.heads, self.shared_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.width = config["hidden_size"] // self.heads

    def language_model(self) -> onnx.ModelProto:
        """From "input_ids" and the caches, to the last token's "logits" and the longer caches."""
        config, table = self.config, "model.embed_tokens"
        rows = self.node("Gather", self.weight(f"{table}.weight").astype(np.float16), "input_ids")
        x = self.node("Cast", rows, to=onnx.TensorProto.FLOAT)
        positions = self.positions()
        for layer in range(config["num_hidden_layers"]):
            x = self.node("Add", x, self.attention(x, layer, positions))
            x = self.node("Add", x, self.feed_forward(x, f"model.layers.{layer}"))
        last = self.node("Slice", x, integers(-1), integers(2**62), integers(1))
        head = table if config["tie_word_embeddings"] else "lm_head"
        logits = self.product(self.normalized(last, "model.norm"), head)
        self.node("Identity", logits, outputs=["logits"])

        past, present = caches(config["num_hidden_layers"], self.shared_heads, self.width)
        inputs = {"input_ids": (np.int64, [1, "tokens"]), **past}
        outputs = {"logits": (np.float32, [1, 1, config["vocab_size"]]), **present}
        return self.model("llama", inputs, outputs)

    def positions(self) -> list[str]:
        """Returns the last position, the total length, and the rotary embedding's two tables."""
        before = self.node("Shape", "past_key_values.0.key", start=2, end=3)
        total = self.node("Add", before, self.node("Shape", "input_ids", start=1))
        total = self.node("Cast", total, to=onnx.TensorProto.INT32)
        speeds = self.config["rope_theta"] ** -(np.arange(0, self.width, 2) / self.width)
        angles = np.outer(np.arange(self.config["max_position_embeddings"]), speeds)
        tables = (self.constant(each(angles).astype(np.float32)) for each in (np.cos, np.sin))
        return [self.node("Sub", total, np.int32(1)), self.node("Squeeze", total), *tables]

    def attention(self, x: str, layer: int, positions: list[str]) -> str:
        name, cache = f"model.layers.{layer}", cache_names(layer)
        x = self.normalized(x, f"{name}.input_layernorm")
        attended = self.node(
            "com.microsoft.GroupQueryAttention",
            *(self.product(x, f"{name}.self_attn.{part}_proj") for part in "qkv"),
            *cache.values(),
            *positions,
            outputs=[f"{name}.attended", *cache],
            num_heads=self.heads,
            kv_num_heads=self.shared_heads,
            do_rotary=1,
        )
        return self.product(attended, f"{name}.self_attn.o_proj")

    def feed_forward(self, x: str, name: str) -> str:
        x = self.normalized(x, f"{name}.post_attention_layernorm")
        gate, up = (self.product(x, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
        gated = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.product(gated, f"{name}.mlp.down_proj")

    def normalized(self, x: str, name: str) -> str:
        scales, epsilon = self.weight(f"{name}.weight"), self.config["rms_norm_eps"]
        return self.node("RMSNormalization", x, scales, epsilon=epsilon)

    def product(self, x: str, name: str) -> str:
        """Level 4 lets an engine round `x` to 8 bits too, and use integer dot products."""
        matrix = self.weight(f"{name}.weight")
        sizes = {"N": matrix.shape[0], "K": matrix.shape[1], "block_size": BLOCK, "bits": self.bits}
        weights = quantized(matrix, self.bits)
        return self.node("com.microsoft.MatMulNBits", x, *weights, accuracy_level=4, **sizes)
