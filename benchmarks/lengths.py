"""MiniLM over sentences of random lengths, beside ONNX Runtime: the cost of changing shapes.

Both engines take each input in turn. The first pass includes compiling.
"""

import argparse
import os
import sys
import time

import numpy as np

import sartor
from benchmarks import corpus, report
from benchmarks.engines import Job, OnnxRuntime, Sartor, relative_error

MODEL = corpus.Entry("MiniLM", "", "huggingface:Xenova/all-MiniLM-L6-v2:onnx/model.onnx", ())
INPUTS, SHORTEST, LONGEST = 200, 5, 256


def sentences() -> list[list[np.ndarray]]:
    """Tokens, attention mask and token types."""
    random = np.random.default_rng(0)
    lengths = random.integers(SHORTEST, LONGEST, INPUTS, endpoint=True)
    tokens = (random.integers(1000, 29000, (1, length), np.int64) for length in lengths)
    return [[each, np.ones_like(each), np.zeros_like(each)] for each in tokens]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.lengths", description=__doc__)
    parser.add_argument("--threads", type=int, default=1, help="for both engines (default: 1)")
    threads = parser.parse_args().threads
    feeds, path = sentences(), MODEL.fetch()
    os.environ["SARTOR_CACHE"] = "off"  # so that the first pass compiles
    ours, theirs = sartor.load(path, threads=threads), OnnxRuntime(Job(path, feeds[0], threads))

    rows = []
    for title in ("First", "Second"):
        our_time = their_time = 0.0
        for feed in feeds:
            start = time.perf_counter()
            outputs = list(ours.run(feed).values())
            middle = time.perf_counter()
            expected = theirs.run(feed)
            their_time += time.perf_counter() - middle
            our_time += middle - start
            if relative_error(outputs, expected) > MODEL.tolerance:
                sys.exit(f"the result for {feed[0].size} tokens is wrong")
        rows.append([title, f"{our_time:.2f}", f"{their_time:.2f}", f"{our_time / their_time:.2f}"])
    lengths = len({feed[0].size for feed in feeds})
    headers = ["Pass", "Sartor", "ONNX Runtime", "Sartor / ONNX Runtime"]
    print(report.conditions([Sartor, OnnxRuntime], threads), end="\n\n")
    print(report.table(f"{INPUTS} inputs of {lengths} different lengths (s)", headers, rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
