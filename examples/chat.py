"""A chat in the terminal with SmolLM2-135M: `python -m examples.chat`. Ctrl-D ends it."""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator

import numpy as np

import sartor
from examples import llama, onnx_writer

SYSTEM = "You are a helpful assistant. Keep your answers short."
LONGEST_REPLY = 512  # tokens


class Conversation:
    """The stream keeps what has been said, as a key/value cache, so each token is read once."""

    def __init__(self, model: sartor.Model, temperature: float) -> None:
        self._stream = model.stream(onnx_writer.carry(model.inputs))
        self._temperature, self._random = temperature, np.random.default_rng()
        self._tokenizer = onnx_writer.published_tokenizer(llama.SMOLLM2)
        self._start, self._end = map(self._tokenizer.token_to_id, ("<|im_start|>", "<|im_end|>"))
        config = onnx_writer.published_json(llama.SMOLLM2, "config.json")
        self._most_tokens = config["max_position_embeddings"]
        self._opening = [self._start, *self._encoded(f"system\n{SYSTEM}")]
        self.reset()

    def reset(self) -> None:
        self._stream.reset()
        self.length = 0  # the tokens in the cache
        self._unread = self._opening.copy()

    def reply(self, message: str) -> Iterator[str]:
        """Yields the reply a token at a time. A conversation that grows too long starts anew."""
        turn = self._next_turn(f"user\n{message}") + self._next_turn("assistant\n")
        room = self._most_tokens - LONGEST_REPLY - len(turn)
        if room < len(self._opening):
            raise ValueError(f"A message of {len(turn)} tokens is too long for this model.")
        if room < self.length + len(self._unread):
            print("(The conversation was too long, and starts anew.)", file=sys.stderr)
            self.reset()
        self._unread += turn
        text = self._tokenizer.decode_stream(skip_special_tokens=True)
        for _ in range(LONGEST_REPLY):
            ids = np.array([self._unread], np.int64)
            logits = self._stream.run({"input_ids": ids}, outputs=["logits"])["logits"]
            self.length, self._unread = self.length + ids.size, []
            if (token := self._drawn(logits[0, -1])) == self._end:
                return
            self._unread = [token]
            yield text.step(token) or ""  # a character may take several tokens

    def _next_turn(self, text: str) -> list[int]:
        """Returns the tokens that end one turn and start another, as the model was trained."""
        return [self._end, *self._encoded("\n"), self._start, *self._encoded(text)]

    def _encoded(self, text: str) -> list[int]:
        """A marker that the user types, such as "<|im_end|>", is only text."""
        return self._tokenizer.encode(text, encode_special_tokens=True).ids

    def _drawn(self, logits: np.ndarray) -> int:
        """Draws one of the likely tokens. The largest sum with Gumbel noise follows the softmax."""
        (likely,) = np.nonzero(logits >= logits.max() - 10 * self._temperature)
        noise = self._temperature * self._random.gumbel(size=len(likely))
        return int(likely[np.argmax(logits[likely] + noise)])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.chat", description=__doc__)
    parser.add_argument("--bits", type=int, choices=[4, 8], default=8, help="of each weight")
    parser.add_argument("--temperature", type=float, default=0.3, help="0 takes the best token")
    options = parser.parse_args(arguments)
    if not options.temperature >= 0:
        parser.error("the temperature must be 0 or more")
    print("The first start downloads 270 MB, and the first reply compiles the model.", flush=True)
    model = sartor.load(llama.write_published(bits=options.bits))
    conversation = Conversation(model, options.temperature)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if message := input("> ").strip():
                show(conversation.reply(message))
    print()


def show(reply: Iterator[str]) -> None:
    times = []
    try:
        for piece in reply:
            print(piece, end="", flush=True)
            times.append(time.perf_counter())
    except ValueError as error:
        print(error, end="")
    rate = f"({(len(times) - 1) / (times[-1] - times[0]):.0f} tokens a second)" if times[1:] else ""
    print(f"\n{rate}")


if __name__ == "__main__":
    main()
