# ruff: noqa: N802, N803
"""Sartor's profile of a model, in Arm NN's forms."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sartor import Event, Model, Phase, Profiler

BACKENDS = {"CpuRef": "reference", "CpuAcc": "cpu", "GpuAcc": "opencl"}
_DEVICES = {ours: theirs for theirs, ours in BACKENDS.items()}
_PREFIXES = {"CpuRef": "Ref", "CpuAcc": "Neon", "GpuAcc": "Cl"}


@dataclass
class _Series:
    """The events of one workload, or of the whole model, over all inferences."""

    label: str
    device: str
    guid: int | None = None
    events: list[Event] = field(default_factory=list)

    def durations(self) -> list[float]:
        return [each.duration_ns / 1000 for each in self.events]

    def as_json(self, number: int) -> dict[str, Any]:
        measurements = {
            "Wall clock time": self.durations(),
            "Wall clock time (Start)": [each.start_ns / 1000 for each in self.events],
            "Wall clock time (Stop)": [(e.start_ns + e.duration_ns) / 1000 for e in self.events],
            "OpenClKernelTimer": [e.device_ns / 1000 for e in self.events if e.device_ns],
        }
        result: dict[str, Any] = {"type": "Event"}
        if self.guid is not None:
            result["GUID"] = str(self.guid)
        for label, raw in measurements.items():
            if raw:
                result[f"{label}_#{number}"] = {"type": "Measurement", "raw": raw, "unit": "us"}
        return result


class IProfiler:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._profiler = Profiler()

    def EnableProfiling(self, enableProfiling: bool) -> None:
        self._model.profiler = self._profiler if enableProfiling else None

    def IsProfilingEnabled(self) -> bool:
        return self._model.profiler is self._profiler

    def as_json(self) -> str:
        return profile_json(self._profiler.events)

    def event_log(self) -> str:
        whole, workloads = _series(self._profiler.events)
        series = [each for each in (whole, *workloads) if each.events]
        timeline = [(event, each) for each in series for event in each.events]
        lines = ["Event Sequence - Name | Duration (ms) | Start (ms) | Stop (ms) | Device"]
        for event, each in sorted(timeline, key=lambda pair: pair[0].start_ns):
            start, duration = event.start_ns / 1e6, event.duration_ns / 1e6
            lines.append(_row(each.label, (duration, start, start + duration), each.device))
        lines += ["", "Event Stats - Name | Avg (ms) | Min (ms) | Max (ms) | Total (ms) | Count"]
        for each in series:
            times = [duration / 1000 for duration in each.durations()]
            figures = (sum(times) / len(times), min(times), max(times), sum(times))
            lines.append(_row(each.label, figures, len(times)))
        return "\n".join([*lines, ""])


def profile_json(events: Sequence[Event]) -> str:
    """`Execute` has the number 2, which PyArmNN's own `get_profiling_data` looks for."""
    whole, workloads = _series(events)
    inference = whole.as_json(1)
    if whole.events:
        inference["Execute_#2"] = whole.as_json(2) | {
            key: each.as_json(number) for key, (number, each) in _keyed(workloads).items()
        }
    return json.dumps({"ArmNN": {"inference_measurements_#1": inference}}, indent="\t") + "\n"


def _series(events: Sequence[Event]) -> tuple[_Series, list[_Series]]:
    whole = _Series("EnqueueWorkload", "Unknown")
    workloads: dict[int, _Series] = {}
    for event in events:
        if event.phase is not Phase.EXECUTE:
            continue
        if (info := event.workload) is None:
            whole.events.append(event)
            continue
        device = _DEVICES.get(info.backend, "Unknown")
        name = f"{_PREFIXES[device]}{info.op}Workload" if device in _PREFIXES else "CopyMemGeneric"
        series = _Series(f"{name}_Execute", device, info.guid)
        workloads.setdefault(info.guid, series).events.append(event)
    return whole, list(workloads.values())


def _keyed(workloads: list[_Series]) -> dict[str, tuple[int, _Series]]:
    return {f"{each.label}_#{number}": (number, each) for number, each in enumerate(workloads, 3)}


def _row(label: str, figures: tuple[float, ...], last: object) -> str:
    return f"{label:>50}{''.join(f'{each:20.6f}' for each in figures)}{last:>20}"


class ProfilerData(NamedTuple):
    inference_data: dict[str, Any]
    per_workload_execution_data: dict[str, dict[str, Any]]


def get_profiling_data(profiler: IProfiler) -> ProfilerData:
    """The time of each inference, and of each workload in each."""

    def times(series: _Series) -> dict[str, Any]:
        return {"time_unit": "us", "execution_time": series.durations()}

    whole, workloads = _series(profiler._profiler.events)
    return ProfilerData(
        times(whole),
        {
            key: times(each) | {"backend": each.device}
            for key, (_, each) in _keyed(workloads).items()
        },
    )
