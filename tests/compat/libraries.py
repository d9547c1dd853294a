"""Uses a published library as its own manual does, and pickles what it finds to a file.

python -m tests.compat.libraries LIBRARY original|stand-in FILE
"""

import importlib
import pickle
import sys
from pathlib import Path

import numpy as np

RUNTIMES = {"magika": "onnxruntime", "openwakeword": "tflite_runtime"}
RATE = 16000


def magika():
    from magika import Magika

    files = [Path(__file__), Path(__file__).parents[2] / "LICENSE", Path(sys.executable).resolve()]
    results = Magika().identify_paths(files)
    return [(str(each.output.label), np.float32(each.score)) for each in results]


def openwakeword():
    """It chains three TFLite models, and resizes the first."""
    from openwakeword import Model

    np.random.seed(0)  # it fills its buffers from noise
    model = Model(["alexa"], inference_framework="tflite")
    scores = [each["alexa"] for each in model.predict_clip(_vowel(), padding=0)]
    return np.float32(scores), model.preprocessor.feature_buffer


def _vowel():
    """A second of harmonics, under a formant that moves."""
    time, order = np.arange(RATE) / RATE, np.arange(1, 25)[:, None]
    phase = 2 * np.pi * np.cumsum(130 + 30 * np.sin(5 * time)) / RATE
    loudness = np.exp(-(((140 * order - 600 - 300 * np.sin(7 * time)) / 300) ** 2))
    noise = np.random.default_rng(0).normal(0, 60, RATE)
    return (4000 * (loudness * np.sin(order * phase)).sum(0) + noise).astype(np.int16)


if __name__ == "__main__":
    library, runtime, output = sys.argv[1:]
    if runtime == "stand-in":
        import sartor.compat

        sartor.compat.install()
    else:  # tflite_runtime's own wheel needs NumPy 1, so its successor takes its place
        for rest in ("", ".interpreter"):
            sys.modules[f"tflite_runtime{rest}"] = importlib.import_module(f"ai_edge_litert{rest}")
    found = globals()[library]()
    Path(output).write_bytes(pickle.dumps((found, sys.modules[RUNTIMES[library]].__name__)))
