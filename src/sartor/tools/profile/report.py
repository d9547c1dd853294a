"""Times a model's layers, and compares each with what its device can do at best.

The field names of the dataclasses here are the keys of `sartor profile --json`.
"""

from __future__ import annotations

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sartor import Event, Phase, WorkloadInfo
from sartor.ir import Array
from sartor.runtime.loading import parsed_source
from sartor.runtime.signature import Shapes
from sartor.support.atomic_write import replacing
from sartor.tools import destinations
from sartor.tools.data import inputs, synthetic
from sartor.tools.loading import LoadOptions
from sartor.tools.observed_model import ObservedModel
from sartor.tools.planned_layer import PlannedLayer
from sartor.tools.profile import trace_events
from sartor.tools.profile.roofline import Roofline

_WARM_UP_RUNS = 2
_SECONDS = 1.0
_FEWEST_RUNS, _MOST_RUNS = 5, 100  # unless a number is asked for


@dataclass(frozen=True)
class LayerTime:
    """One layer's time and work in one inference, summed if the layer runs several times."""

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
class DeviceReport:
    """The peak rates that were measured on one back end's device."""

    backend: str
    description: str
    peaks: Mapping[str, float]  # multiply-adds a second, by arithmetic
    bandwidths: Mapping[int, float]  # bytes a second, by the bytes moved


@dataclass(frozen=True)
class Profile:
    inputs: Sequence[inputs.InputSummary]
    runs: int
    seconds: float
    layer_seconds: float
    multiply_adds: int
    share_of_peak: float | None
    seconds_by_op: Mapping[str, float]
    layers: Sequence[LayerTime]
    devices: Sequence[DeviceReport]


def profile_model(
    model_file: Path,
    options: LoadOptions,
    shapes: Shapes,
    input_files: Sequence[str] | None,
    *,
    runs: int | None,
    top: int | None,
    trace_file: Path | None,
    armnn_file: Path | None,
) -> Profile:
    """Times the model's layers, and writes the events to the trace files that are asked for."""
    destinations.check([trace_file, armnn_file], model_file, inputs.possible_paths(input_files))
    backend_options = options.backend_options()
    observed = ObservedModel(parsed_source(model_file), options.backends, backend_options, shapes)
    feeds = inputs.prepare(observed.model, synthetic.read_or_generate(observed.model, input_files))
    with synthetic.noted_in_errors(feeds):
        events = _record_events(observed, inputs.arrays(feeds), runs)
    if trace_file is not None:
        with replacing(trace_file) as file:
            file.write(trace_events.perfetto_json(events).encode())
    if armnn_file is not None:
        from sartor.compat.pyarmnn.profiling import profile_json

        with replacing(armnn_file) as file:
            file.write(profile_json(events).encode())
    return _summarise(observed, events, inputs.summarise(feeds), top)


def _record_events(
    observed: ObservedModel, arrays: Mapping[str, Array], runs: int | None
) -> list[Event]:
    """Runs the model, and returns the events of loading and of the runs after a warm-up."""
    for _ in range(_WARM_UP_RUNS):
        observed.model.run(arrays)
    loading = [each for each in observed.profiler.events if each.phase is not Phase.EXECUTE]
    observed.profiler.clear()
    deadline = time.perf_counter() + _SECONDS
    for done in range(runs or _MOST_RUNS):
        if runs is None and done >= _FEWEST_RUNS and time.perf_counter() > deadline:
            break
        observed.model.run(arrays)
    return [*loading, *observed.profiler.events]


def _summarise(
    observed: ObservedModel,
    events: Sequence[Event],
    input_summaries: Sequence[inputs.InputSummary],
    top: int | None,
) -> Profile:
    """Turns the events into a profile, in which each time is the median over the inferences."""
    executed = [each for each in events if each.phase is Phase.EXECUTE]
    inference_ns = {each.inference: each.duration_ns for each in executed if each.workload is None}
    infos: dict[int, WorkloadInfo] = {}
    spent: dict[int, Counter[int | None]] = defaultdict(Counter)
    calls: Counter[int] = Counter()
    for event in executed:
        if (info := event.workload) is not None:
            infos[info.guid] = info
            nanoseconds = event.duration_ns if event.device_ns is None else event.device_ns
            spent[info.guid][event.inference] += nanoseconds
            calls[info.guid] += 1

    rooflines = {each.name: Roofline(each) for each in observed.backends if Roofline.supports(each)}
    all_planned = observed.planned()
    numbers = {guid: n for n, guid in enumerate(g for g in all_planned if g in infos)}
    layers = []
    for guid, info in infos.items():
        seconds = statistics.median(spent[guid][each] for each in inference_ns) / 1e9
        layer = LayerTime(numbers.get(guid), info.name, info.op, info.backend, (), seconds)
        times = calls[guid] / len(inference_ns)
        if (planned := all_planned.get(guid)) is not None:
            layer = _with_roofline_shares(layer, planned, times, rooflines.get(info.backend))
        else:
            layer = replace(layer, moved_bytes=round(times * _nbytes(info)))
        layers.append(layer)

    by_op: dict[str, float] = defaultdict(float)
    for each in layers:
        by_op[each.op] += each.seconds
    total = sum(by_op.values())
    at_peak = sum(each.seconds * (each.share_of_peak or 0) for each in layers)
    return Profile(
        input_summaries,
        len(inference_ns),
        statistics.median(inference_ns.values()) / 1e9,
        total,
        sum(each.multiply_adds for each in layers),
        at_peak / total if at_peak else None,
        dict(sorted(by_op.items(), key=lambda pair: -pair[1])),
        sorted(layers, key=lambda each: -each.seconds)[:top] if top else layers,
        [
            _device(each.name, each.description, rooflines.get(each.name))
            for each in observed.backends
            if any(layer.backend == each.name for layer in layers)
        ],
    )


def _nbytes(transfer: WorkloadInfo) -> int:
    """Returns the bytes that a transfer between memories copies."""
    (tensor,) = transfer.outputs
    return int(math.prod(tensor.shape) * tensor.dtype.itemsize)


def _with_roofline_shares(
    layer: LayerTime, planned: PlannedLayer, times: float, roofline: Roofline | None
) -> LayerTime:
    """Adds a layer's work, and the shares of the peak rate and the bandwidth that it reaches.

    A share is the time that the work would take at the device's best, over the time that it took.
    `times` is how often the layer runs in one inference.
    """
    arithmetic = planned.arithmetic
    layer = replace(
        layer,
        fused=planned.fused,
        multiply_adds=round(times * planned.multiply_adds),
        arithmetic=arithmetic.value if arithmetic else None,
        moved_bytes=round(times * planned.moved_bytes),
    )
    if roofline is None or not layer.seconds or not layer.moved_bytes:
        return layer
    computing = layer.multiply_adds / roofline.peak(arithmetic) if arithmetic else 0
    copying = layer.moved_bytes / roofline.bandwidth(planned.moved_bytes)
    return replace(
        layer,
        share_of_peak=computing / layer.seconds if arithmetic else None,
        share_of_bandwidth=copying / layer.seconds if copying > computing else None,
    )


def _device(name: str, description: str, roofline: Roofline | None) -> DeviceReport:
    if roofline is None:
        return DeviceReport(name, description, {}, {})
    peaks = {arithmetic.value: rate for arithmetic, rate in roofline.peaks.items()}
    return DeviceReport(name, description, peaks, dict(sorted(roofline.bandwidths.items())))
