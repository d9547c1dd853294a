"""From the start of a process to its first result, and the memory that it then holds.

Sartor starts with an empty cache and with a warm one, in turns with its peers. Prints Markdown.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import corpus, report
from benchmarks.engines import PEERS, Engine, Job, Sartor

COLD, WARM = "Sartor, cold", "Sartor, warm"
CHILD = """
import pickle, sys
engine, job = pickle.load(sys.stdin.buffer)
run = engine(job)
run()
print(flush=True)
for _ in range(3):
    run()
import psutil
print(psutil.Process().memory_info().rss, "onnx" in sys.modules)
"""


@dataclass(frozen=True)
class Start:
    seconds: float
    resident_bytes: int  # of the whole process, after a few runs
    imports_onnx: bool


def start(engine: type[Engine], job: Job, cache: str) -> Start:
    command, pipe = [sys.executable, "-c", CHILD], subprocess.PIPE
    environment = os.environ | {"SARTOR_CACHE": cache}
    root, begun = Path(__file__).parents[1], time.perf_counter()
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, cwd=root) as child:
        child.stdin.write(pickle.dumps((engine, job)))
        child.stdin.close()
        child.stdout.readline()
        seconds, last = time.perf_counter() - begun, child.stdout.read().split()
    if child.returncode:
        raise RuntimeError(f"{engine.name} cannot run {job.path.name}")
    return Start(seconds, int(last[-2]), last[-1] == b"True")


def starts(job: Job, rounds: int) -> dict[str, list[Start]]:
    found = defaultdict(list)
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            found[COLD].append(start(Sartor, job, cache))
            found[WARM].append(start(Sartor, job, cache))
            for peer in (each for each in PEERS if job.path.suffix in each.suffixes):
                found[peer.name].append(start(peer, job, cache))
    return found


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.start", description=__doc__)
    parser.add_argument("names", nargs="*", help="models or groups (default: all)")
    parser.add_argument("--threads", type=int, default=1, help="for every engine (default: 1)")
    parser.add_argument("--rounds", type=int, default=5, help="starts of each (default: 5)")
    options = parser.parse_intermixed_args(arguments)
    names = [COLD, WARM, *(peer.name for peer in PEERS)]
    times, sizes, remarks = [], [], []
    for entry in corpus.select(options.names):
        job = Job(entry.fetch().absolute(), entry.arrays(), options.threads)
        found = starts(job, options.rounds)
        seconds = {n: statistics.median(x.seconds for x in each) for n, each in found.items()}
        held = {n: max(x.resident_bytes for x in each) / 2**20 for n, each in found.items()}
        ratios = [f"{seconds[name] / seconds['OpenVINO']:.2f}" for name in (COLD, WARM)]
        times.append([entry.name, *(f"{seconds[n]:.2f}" if n in found else "" for n in names)])
        times[-1] += ratios
        sizes.append([entry.name, *(f"{held[n]:.0f}" if n in found else "" for n in names)])
        importing = (name for name in (COLD, WARM) if found[name][0].imports_onnx)
        remarks += [f"- {entry.name}: {name} imports onnx" for name in importing]
    print(
        report.conditions((Sartor, *PEERS), options.threads),
        report.table(
            "Process start to first result (s)",
            ["Model", *names, "Cold / OpenVINO", "Warm / OpenVINO"],
            times,
        ),
        report.table("Resident memory (MiB)", ["Model", *names], sizes),
        "\n".join(remarks),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
