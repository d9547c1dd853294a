"""Runs a TFLite file on chosen back ends."""

import sartor

BACKENDS = ["reference", "cpu", "opencl"]


def run(data, arrays, *backends):
    return list(sartor.load(data, backends=backends, threads=1).run(arrays).values())
