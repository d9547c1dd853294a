"""Published speech models, which have state, branches and sizes that follow their data."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sartor
from tests.frontends.harness import run_onnxruntime

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@pytest.mark.sampled(8)
@pytest.mark.usefixtures("corpus")  # without one, the tests download nothing
def test_a_piper_voice_without_noise_matches_onnx_runtime():
    path = pytest.importorskip("huggingface_hub").hf_hub_download("rhasspy/piper-voices", VOICE)
    model = sartor.load(path)
    for length in (15, 31):
        phonemes = np.random.default_rng(length).integers(1, 60, (1, length))
        arrays = [phonemes, np.array([length]), np.array([0, 1, 0], np.float32)]
        (ours,), (theirs,) = model.run(arrays).values(), run_onnxruntime(path, arrays)
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max(), strict=True)


def test_two_microphones_share_a_voice_detector(corpus):
    path = corpus / "models" / "silero_vad.onnx"
    model, random = sartor.load(path), np.random.default_rng(0)

    def listen(rate, chunks):
        stream = model.stream({"stateN": "state"})
        return [stream.run([each, rate])["output"] for each in chunks]

    rates = (16000, 8000)
    sounds = [random.uniform(-1, 1, (3, 1, size)).astype(np.float32) for size in (576, 288)]
    with ThreadPoolExecutor(2) as pool:
        heard = list(pool.map(listen, rates, sounds))
    for rate, chunks, results in zip(rates, sounds, heard, strict=True):
        state = np.zeros((2, 1, 128), np.float32)
        for chunk, ours in zip(chunks, results, strict=True):
            theirs, state = run_onnxruntime(path, [chunk, state, np.array(rate)])
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
