"""How the cpu back end finds out about the machine, and where its threads run."""

import ctypes
import os
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import sartor
from sartor.backends.cpu.targets import features, isa
from sartor.support.cores import allowed_cores, fast_cores, most_threads


def linux(hwcap, hwcap2):
    def getauxval(entry):
        return {16: hwcap, 26: hwcap2}[entry.value]

    return SimpleNamespace(getauxval=getauxval)


def macos(**values):
    def sysctlbyname(name, place, *_):
        key = name.decode().rpartition(".")[2]
        ctypes.cast(place, ctypes.POINTER(ctypes.c_int))[0] = values.get(key, 1)
        return 0 if key in values else -1

    return SimpleNamespace(sysctlbyname=sysctlbyname)


@pytest.mark.parametrize(
    ("system", "libc", "found", "best"),
    [
        ("linux", linux(0x887, 0), set(), "portable"),
        ("linux", linux(0x119FFF, 0), {"dotprod", "fullfp16"}, "dotprod"),
        ("linux", linux(0x119FFF, 1 << 13), {"dotprod", "fullfp16", "i8mm"}, "i8mm"),
        ("linux", linux(0x887 | 1 << 9, 0), set(), "portable"),  # scalar float16 is not enough
        (
            "darwin",
            macos(FEAT_DotProd=1, FEAT_FP16=1, FEAT_I8MM=0),
            {"dotprod", "fullfp16"},
            "dotprod",
        ),
        ("darwin", macos(), set(), "portable"),
        ("freebsd14", None, set(), "portable"),
    ],
)
def test_arm_features_come_from_the_system(monkeypatch, system, libc, found, best):
    monkeypatch.delenv("SARTOR_ISA", raising=False)
    assert features.arm_features(system, libc) == found
    assert isa.choose(features.Processor("aarch64", frozenset(found))).name == best


@pytest.mark.parametrize(("name", "words"), [("dotprod", "lacks"), ("sve9", "no instruction set")])
def test_an_instruction_set_cannot_be_forced_upward(monkeypatch, name, words):
    monkeypatch.setenv("SARTOR_ISA", name)
    monkeypatch.setattr(features, "host", lambda: features.named("cortex-a53"))
    with pytest.raises(sartor.BackendError, match=f"{words}; choose from portable"):
        isa.choose(features.named("cortex-a53"))


@pytest.mark.parametrize("forced", ["portable", "avx2"])
@pytest.mark.parametrize(
    ("target", "best"),
    [("raspberry-pi-5", "dotprod"), ("raspberry-pi-2", "armv7"), ("rv64gcv", "rvv")],
)
def test_a_forced_instruction_set_leaves_other_architectures_alone(
    monkeypatch, forced, target, best
):
    monkeypatch.setenv("SARTOR_ISA", forced)
    monkeypatch.setattr(features, "host", lambda: features.named("x86-64-v4"))
    assert isa.choose(features.named(target)).name == best


@pytest.mark.parametrize(
    ("capacities", "allowed", "fast"),
    [
        ([414] * 4 + [1024] * 4, range(8), {4, 5, 6, 7}),
        ([414] * 4 + [1024] * 4, range(3), {0, 1, 2}),
        ([300] * 2 + [870] * 2 + [1024], range(5), {2, 3, 4}),
        ([], range(2), {0, 1}),
    ],
)
def test_the_fast_cores_are_the_default(tmp_path, capacities, allowed, fast):
    for core, capacity in enumerate(capacities):
        (tmp_path / f"cpu{core}").mkdir()
        (tmp_path / f"cpu{core}" / "cpu_capacity").write_text(f"{capacity}\n")
    assert fast_cores(allowed, tmp_path) == fast


def shared_layer():
    network = sartor.Network()
    network.output(network.relu(network.input("x", (1 << 20,))), "y")
    return network, np.linspace(-1, 1, 1 << 20, dtype=np.float32)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="the system cannot pin threads")
@pytest.mark.skipif(most_threads() < 2, reason="there is only one core")
def test_cores_pins_the_workers_and_leaves_the_caller_as_it_was():
    network, x = shared_layer()
    before, others = allowed_cores(), {each.id for each in psutil.Process().threads()}
    model = sartor.load(network, cores=[min(before), max(before)], threads=2, spin=False)
    np.testing.assert_array_equal(model.run(x)["y"], np.maximum(x, 0))
    (worker,) = {each.id for each in psutil.Process().threads()} - others
    assert os.sched_getaffinity(worker) == {max(before)}
    assert allowed_cores() == before


@pytest.mark.parametrize("spin", [True, False])
def test_many_runs_with_more_threads_than_cores_lose_no_work(spin, monkeypatch):
    monkeypatch.setattr("sartor.runtime.options.most_threads", lambda: 999)
    network, x = shared_layer()
    model = sartor.load(network, threads=len(allowed_cores()) + 3, spin=spin)
    for shift in range(40):
        np.testing.assert_array_equal(model.run(x + shift / 40)["y"], np.maximum(x + shift / 40, 0))


@pytest.mark.parametrize(
    "options", [{"cores": []}, {"cores": [-1]}, {"cores": 2}, {"cores": "0"}, {"precision": "bf16"}]
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(sartor.InputError, match=f"{next(iter(options))} must"):
        sartor.load(shared_layer()[0], **options)


def test_half_precision_keeps_float32_where_there_is_none():
    network, _ = shared_layer()
    with pytest.warns(UserWarning, match="keeps float32"):
        assert sartor.load(network, backends=["reference"], precision="half").precision == "single"
