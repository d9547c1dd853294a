"""What `sartor profile` measures. The fields' names are those of its JSON."""

from __future__ import annotations

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sartor import Event, Phase, WorkloadInfo
from sartor.ir import Array
from sartor.tools.data import samples
from sartor.tools.explanation import Explained, Planned
from sartor.tools.profile.roofline import Roofline

_WARM_UP_RUNS = 2
_SECONDS = 1.0
_FEWEST_RUNS, _MOST_RUNS = 5, 100  # unless a number is asked for


@dataclass(frozen=True)
class LayerTime:
    """Of one inference, however often the layer runs in it."""

    number: int | None  # as in `sartor inspect`, which lists no transfers
    name: str
    op: str
    backend: str
    fused: Sequence[str]
    seconds: float
    multiply_adds: int = 0
    arithmetic: str | None = None
    moved_bytes: int = 0
    share_of_peak: float | None = None
    share_of_bandwidth: float | None = None  # only where copying takes longer than multiplying


@dataclass(frozen=True)
class Device:
    backend: str
    description: str
    peaks: Mapping[str, float]  # multiply-adds a second, by arithmetic
    bandwidths: Mapping[int, float]  # bytes a second, by the bytes moved


@dataclass(frozen=True)
class Profile:
    inputs: Sequence[samples.Fed]
    runs: int
    seconds: float
    layer_seconds: float
    multiply_adds: int
    share_of_peak: float | None
    seconds_by_op: Mapping[str, float]
    layers: Sequence[LayerTime]
    devices: Sequence[Device]


def record(explained: Explained, arrays: Mapping[str, Array], runs: int | None) -> list[Event]:
    """The events of loading, and of the runs that follow a warm-up."""
    for _ in range(_WARM_UP_RUNS):
        explained.model.run(arrays)
    loading = [each for each in explained.profiler.events if each.phase is not Phase.EXECUTE]
    explained.profiler.clear()
    deadline = time.perf_counter() + _SECONDS
    for done in range(runs or _MOST_RUNS):
        if runs is None and done >= _FEWEST_RUNS and time.perf_counter() > deadline:
            break
        explained.model.run(arrays)
    return [*loading, *explained.profiler.events]


def summarise(
    explained: Explained, events: Sequence[Event], fed: Sequence[samples.Fed], top: int | None
) -> Profile:
    """Each time is the median over the inferences."""
    executed = [each for each in events if each.phase is Phase.EXECUTE]
    whole = {each.inference: each.duration_ns for each in executed if each.workload is None}
    infos: dict[int, WorkloadInfo] = {}
    spent: dict[int, Counter[int | None]] = defaultdict(Counter)
    calls: Counter[int] = Counter()
    for event in executed:
        if (info := event.workload) is not None:
            infos[info.guid] = info
            own = event.duration_ns if event.device_ns is None else event.device_ns
            spent[info.guid][event.inference] += own
            calls[info.guid] += 1

    ceilings = {
        each.name: Roofline(each) for each in explained.backends if Roofline.exist_for(each)
    }
    numbers = {guid: n for n, guid in enumerate(g for g in explained.planned if g in infos)}
    layers = []
    for guid, info in infos.items():
        seconds = statistics.median(spent[guid][each] for each in whole) / 1e9
        layer = LayerTime(numbers.get(guid), info.name, info.op, info.backend, (), seconds)
        times = calls[guid] / len(whole)
        if (planned := explained.planned.get(guid)) is not None:
            layer = _rated(layer, planned, times, ceilings.get(info.backend))
        else:
            layer = replace(layer, moved_bytes=round(times * _nbytes(info)))
        layers.append(layer)

    by_op: dict[str, float] = defaultdict(float)
    for each in layers:
        by_op[each.op] += each.seconds
    total = sum(by_op.values())
    at_peak = sum(each.seconds * (each.share_of_peak or 0) for each in layers)
    return Profile(
        fed,
        len(whole),
        statistics.median(whole.values()) / 1e9,
        total,
        sum(each.multiply_adds for each in layers),
        at_peak / total if at_peak else None,
        dict(sorted(by_op.items(), key=lambda pair: -pair[1])),
        sorted(layers, key=lambda each: -each.seconds)[:top] if top else layers,
        [
            _device(each.name, each.description, ceilings.get(each.name))
            for each in explained.backends
            if any(layer.backend == each.name for layer in layers)
        ],
    )


def _nbytes(transfer: WorkloadInfo) -> int:
    (tensor,) = transfer.outputs
    return int(math.prod(tensor.shape) * tensor.dtype.itemsize)


def _rated(
    layer: LayerTime, planned: Planned, times: float, ceilings: Roofline | None
) -> LayerTime:
    """A share is the time that the work would take at the ceiling, over the time that it took."""
    arithmetic = planned.arithmetic
    layer = replace(
        layer,
        fused=planned.fused,
        multiply_adds=round(times * planned.multiply_adds),
        arithmetic=arithmetic.value if arithmetic else None,
        moved_bytes=round(times * planned.moved_bytes),
    )
    if ceilings is None or not layer.seconds or not layer.moved_bytes:
        return layer
    computing = layer.multiply_adds / ceilings.peak(arithmetic) if arithmetic else 0
    copying = layer.moved_bytes / ceilings.bandwidth(planned.moved_bytes)
    return replace(
        layer,
        share_of_peak=computing / layer.seconds if arithmetic else None,
        share_of_bandwidth=copying / layer.seconds if copying > computing else None,
    )


def _device(name: str, description: str, ceilings: Roofline | None) -> Device:
    if ceilings is None:
        return Device(name, description, {}, {})
    peaks = {arithmetic.value: rate for arithmetic, rate in ceilings.peaks.items()}
    return Device(name, description, peaks, dict(sorted(ceilings.bandwidths.items())))
