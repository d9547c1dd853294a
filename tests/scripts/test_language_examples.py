"""The chat, the two transcribers, and the benchmark for decoders."""

import io
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from benchmarks import decoder
from examples import chat, llama, onnx_writer, transcribe, whisper
from examples.transcribe_c import export

EXAMPLES = Path(chat.__file__).parent
SAID = "the children walked along the river"
# It writes what `read_wav` gives to its standard output.
DUMP = """#include <stdio.h>
#include "wav.h"
int main(int argc, char **argv) {
  float *samples; size_t count; const char *failure = read_wav(argv[1], 16000, &samples, &count);
  return failure ? fputs(failure, stderr), 1 : fwrite(samples, 4, count, stdout) != count; }"""


def require(repository):
    try:
        hf_hub_download(repository, "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip("the weights are not cached, and Hugging Face cannot be reached")


def compiled(program, *arguments):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    flags = "-O1", "-std=c99", "-Wall", "-Werror", f"-I{EXAMPLES / 'transcribe_c'}"
    sources = *arguments, EXAMPLES / "transcribe_c/wav.c"
    subprocess.run(["cc", *flags, *sources, "-lm", "-pthread", "-o", program], check=True)
    return program


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wav")
    (folder / "dump.c").write_text(DUMP)
    return compiled(folder / "dump", folder / "dump.c")


@pytest.mark.parametrize(
    ("rate", "channels", "subtype", "container"),
    [
        (16000, 1, "PCM_16", "WAV"),
        (44100, 2, "PCM_24", "WAVEX"),
        (48000, 2, "FLOAT", "WAV"),
        (8000, 1, "PCM_U8", "WAV"),
        (22050, 6, "PCM_32", "WAVEX"),
        (96000, 1, "DOUBLE", "WAVEX"),
    ],
)
def test_python_and_c_read_a_wav_file_of_any_kind(
    rate, channels, subtype, container, dump, tmp_path
):
    def tone(hertz, rate):
        return 0.4 * np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate)

    frames = np.zeros((rate // 2, channels))
    frames[:, -1] = tone(440, rate) + tone(10_000, rate) * (rate > 20_000)  # too high to keep
    soundfile.write(path := tmp_path / "tone.wav", frames, rate, subtype, format=container)
    from_c = np.frombuffer(subprocess.check_output([dump, path]), np.float32)
    for samples in (transcribe.read_sound(path), from_c):
        assert len(samples) == 8000
        error = (samples * channels - tone(440, 16000))[100:-100]
        assert np.abs(error).max() < (0.02 if subtype == "PCM_U8" else 0.002)


def test_a_file_that_cannot_be_transcribed_gets_a_reason(dump, tmp_path):
    (tmp_path / "text.wav").write_text("This is no sound at all.")
    (tmp_path / "cut.wav").write_bytes((EXAMPLES / "speech.wav").read_bytes()[:30])
    soundfile.write(tmp_path / "nan.wav", [0.5, np.nan], 16000, "FLOAT")
    soundfile.write(tmp_path / "ulaw.wav", np.zeros(800), 8000, "ULAW")
    reasons = {
        "text": ("as sound", "not a WAV file"),
        "cut": ("as sound", "cut short"),
        "nan": ("not finite", "not finite"),
        "ulaw": ("is silent", "compressed"),
        "missing": ("No such file", "No such file"),
    }
    for name, (in_python, in_c) in reasons.items():
        with pytest.raises(SystemExit, match=in_python):
            transcribe.main([path := str(tmp_path / f"{name}.wav")])
        assert in_c in subprocess.run([dump, path], capture_output=True, text=True).stderr


def test_a_long_recording_is_cut_in_a_pause():
    samples = np.ones(50 * whisper.RATE, np.float32)
    samples[27 * whisper.RATE :][: transcribe.PAUSE] = 0
    assert [len(each) / whisper.RATE for each in transcribe.windows(samples)] == [27.1, 22.9]


@pytest.mark.sampled(16)
def test_python_and_c_transcribe_a_long_recording_alike(tmp_path, monkeypatch, capsys):
    require(whisper.REPOSITORY)
    monkeypatch.setattr(onnx_writer, "FOLDER", tmp_path)
    speech = soxr.resample(transcribe.read_sound(EXAMPLES / "speech.wav"), whisper.RATE, 44100)
    sound = np.concatenate([speech, np.zeros(26 * 44100), speech])
    soundfile.write(path := tmp_path / "long.wav", np.stack([sound, sound], 1), 44100, "PCM_24")
    transcribe.main([str(path)])
    lines = capsys.readouterr().out.splitlines()
    assert [SAID in line.lower() for line in lines] == [True, True]

    folder = export.main()
    libraries = [folder / name / f"lib{name}.a" for name in ("encoder", "decoder")]
    program = compiled(folder / "run", f"-I{folder}", EXAMPLES / "transcribe_c/main.c", *libraries)
    assert subprocess.check_output([program, path], text=True).splitlines() == lines


@pytest.mark.sampled(16)
def test_the_chat_remembers_what_was_said(tmp_path, monkeypatch, capsys):
    require(llama.SMOLLM2)
    monkeypatch.setattr(onnx_writer, "FOLDER", tmp_path)
    typed = ["What is the capital of France?", "", "word " * 9000, "And of Italy?"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(typed)))
    chat.main(["--temperature", "0"])
    replies = capsys.readouterr().out.split("> ")
    assert "Paris" in replies[1] and "too long" in replies[3] and "Rome" in replies[4]


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_weights_are_within_a_step_of_the_published_ones(bits):
    matrix = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
    matrix[0, :32] = 0
    codes, scales = llama.quantized(matrix, bits)
    codes = codes if bits == 8 else np.stack([codes & 15, codes >> 4], -1).reshape(3, 2, 32)
    error = (codes - 2.0 ** (bits - 1)) * scales[..., None] - matrix.reshape(3, 2, 32)
    assert (np.abs(error) <= np.abs(scales[..., None]) * 1.001).all()


@pytest.mark.sampled(4)
def test_the_benchmark_times_a_small_decoder(tmp_path, capsys):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 1, "vocab_size": 3200, "max_position_embeddings": 64}
    config = sizes | {"tie_word_embeddings": True, "rope_theta": 1e4, "rms_norm_eps": 1e-5}
    layer = {f"self_attn.{x}_proj": (32 if x in "kv" else 64, 64) for x in "qkvo"}
    layer |= {f"mlp.{x}_proj": (64, 64) for x in ("gate", "up", "down")}
    layer |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"embed_tokens": (3200, 64), "norm": (64,)}
    random = np.random.default_rng(0)
    weights = {f"model.{name}.weight": random.normal(0, 0.3, x) for name, x in shapes.items()}
    onnx.save(llama.LlamaWriter(weights, config, 4).language_model(), path := tmp_path / "m.onnx")

    assert decoder.weight_bytes(path) == (3200 + 6 * 64) * 64 * (4 + 1) // 8
    assert (
        decoder.main(["--model", str(path), "--prompt", "9", "--tokens", "4", "--rounds", "1"]) == 0
    )
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(" | ")[0] for line in lines[6:8]] == ["| Sartor", "| ONNX Runtime"]
    assert lines[-1].startswith("A token reads 0.1 MB of weights")
