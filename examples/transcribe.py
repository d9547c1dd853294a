"""Transcribes a sound file with Whisper: `python -m examples.transcribe [WAV]`."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

import sartor
from examples import onnx_writer, whisper
from examples.whisper import RATE, WINDOW

PAUSE = RATE // 5  # the samples of a stretch in which a long recording may be cut
SILENCE = 1e-3  # Whisper makes up words for a window with no louder sample


def read_sound(path: Path) -> np.ndarray:
    """Returns the mean of the file's channels, at Whisper's rate."""
    with path.open("rb") as file:
        frames, rate = soundfile.read(file, dtype="float32", always_2d=True)
    if not np.isfinite(frames).all():
        raise ValueError("some of its samples are not finite")
    return soxr.resample(frames.mean(axis=1), rate, RATE)


def windows(samples: np.ndarray) -> Iterator[np.ndarray]:
    """Yields up to 30 seconds at a time. Each ends where the last five of those are quietest."""
    while len(samples) > WINDOW:
        stretches = samples[WINDOW - 5 * RATE : WINDOW].reshape(-1, PAUSE)
        cut = WINDOW - 5 * RATE + PAUSE * np.square(stretches).sum(axis=1).argmin() + PAUSE // 2
        yield samples[:cut]
        samples = samples[cut:]
    yield samples


class Transcriber:
    def __init__(self) -> None:
        self._encoder, self._decoder = map(sartor.load, whisper.write_published())
        self._tokenizer = onnx_writer.published_tokenizer(whisper.REPOSITORY)
        self._special = whisper.vocabulary()

    def text(self, samples: np.ndarray) -> str:
        """Finds the language of one window, and then takes the likeliest token at each step."""
        heard = self._encoder.run(np.pad(samples, (0, WINDOW - len(samples))))
        stream = self._decoder.stream(onnx_writer.carry(self._decoder.inputs))
        special, tokens = self._special, []

        def best_after(token: int, first: int = 0, last: int = special["end"]) -> int:
            logits = stream.run({"token": [[token]], **heard}, outputs=["logits"])["logits"]
            return first + int(logits[0, first : last + 1].argmax())

        language = best_after(special["start"], special["first_language"], special["last_language"])
        for each in (language, special["transcribe"], special["no_timestamps"]):
            token = best_after(each)
        while token != special["end"] and len(tokens) < special["most_tokens"]:
            tokens.append(token)
            token = best_after(token)
        return self._tokenizer.decode(tokens).strip()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.transcribe", description=__doc__)
    parser.add_argument("wav", type=Path, nargs="?", default=Path(__file__).with_name("speech.wav"))
    path = parser.parse_args(arguments).wav
    try:
        samples = read_sound(path)
    except soundfile.LibsndfileError as error:
        sys.exit(f"cannot read {path} as sound: {error.error_string}")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {path}: {getattr(error, 'strerror', error)}")
    audible = [each for each in windows(samples) if np.abs(each).max(initial=0) > SILENCE]
    if not audible:
        sys.exit(f"{path} is silent")
    transcriber = Transcriber()
    for window in audible:
        print(transcriber.text(window), flush=True)


if __name__ == "__main__":
    main()
