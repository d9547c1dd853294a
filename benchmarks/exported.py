"""An exported library's size, and the start and the memory of a C program that uses it.

Beside it stands a Python script on the model's own runtime. It needs `cc`. Prints Markdown.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import sartor
from benchmarks import corpus, report
from benchmarks.engines import Job, LiteRT, OnnxRuntime
from benchmarks.start import Start, start

# It prints a line after the first result, and then its peak of resident memory in KiB.
PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"

int main(void) {
  static const size_t sizes[] = {SIZES};
  static sartor_tensor inputs[MODEL_INPUTS], outputs[MODEL_OUTPUTS];
  for (int n = 0; n < MODEL_INPUTS; n++) {
    inputs[n] = (sartor_tensor){calloc(sizes[n], 1), sizes[n], model_input(n)->rank, {0}};
    memcpy(inputs[n].shape, model_input(n)->shape, sizeof inputs[n].shape);
    if (model_input(n)->type != SARTOR_INT64) memset(inputs[n].data, 1, sizes[n]);
  }
  model_context *context;
  if (model_create(&context, 0)) return 1;
  for (int run = 0; run < 4; run++) {
    if (model_run(context, inputs, outputs)) return 1;
    if (run == 0) puts(""), fflush(stdout);
  }
  char line[256];
  for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);)
    if (strncmp(line, "VmHWM:", 6) == 0) printf("%ld\n", atol(line + 6));
  return 0;
}
"""


def built(job: Job, folder: Path) -> Path:
    shapes = [each.shape for each in job.arrays]
    sartor.export(job.path, folder, threads=job.threads, shapes=shapes, inputs=list(job.arrays))
    sizes = ", ".join(str(each.nbytes) for each in job.arrays)
    (folder / "start.c").write_text(PROGRAM.replace("SIZES", sizes))
    command = "cc", "-O2", "start.c", "libmodel.a", "-lm", "-pthread", "-o", "start"
    subprocess.run(command, cwd=folder, check=True)
    return folder / "start"


def start_in_c(program: Path) -> Start:
    begun = time.perf_counter()
    with subprocess.Popen([program], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        seconds, kibibytes = time.perf_counter() - begun, child.stdout.read()
    if child.returncode:
        raise RuntimeError(f"{program} has failed")
    return Start(seconds, 1024 * int(kibibytes), imports_onnx=False)


def row(entry: corpus.Entry, threads: int, rounds: int) -> list[str]:
    job = Job(entry.fetch().absolute(), entry.arrays(), threads)
    peer = LiteRT if job.path.suffix in LiteRT.suffixes else OnnxRuntime
    with tempfile.TemporaryDirectory() as folder:
        program = built(job, Path(folder))
        sizes = job.path.stat().st_size, program.with_name("libmodel.a").stat().st_size
        turns = [(start_in_c(program), start(peer, job, "off")) for _ in range(rounds)]
    sides = list(zip(*turns, strict=True))
    own, theirs = (statistics.median(each.seconds for each in side) for side in sides)
    return [
        entry.name,
        *(f"{each / 1e3:,.0f}" for each in sizes),
        *(f"{1e3 * each:.1f}" for each in (own, theirs)),
        *(f"{max(each.resident_bytes for each in side) / 1e6:.1f}" for side in sides),
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.exported", description=__doc__)
    parser.add_argument("names", nargs="*", help="models or groups (default: all)")
    parser.add_argument("--threads", type=int, default=1, help="for both programs (default: 1)")
    parser.add_argument("--rounds", type=int, default=5, help="starts of each (default: 5)")
    options = parser.parse_intermixed_args(arguments)
    rows = [row(each, options.threads, options.rounds) for each in corpus.select(options.names)]
    headers = ["Model", "File (KB)", "Library (KB)", "First result, C (ms)", "Script (ms)"]
    headers += ["Resident, C (MB)", "Script (MB)"]
    print(report.conditions((LiteRT, OnnxRuntime), options.threads), end="\n\n")
    print(report.table("Exported libraries", headers, rows))


if __name__ == "__main__":
    main()
