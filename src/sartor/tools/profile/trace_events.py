"""Writes a profiler's events in the Trace Event Format, which Perfetto and Chrome open."""

import json
from collections.abc import Sequence
from typing import Any

from sartor import Event, Phase
from sartor.tools import terminal

_MODEL_EVENT_NAMES = {Phase.LOAD: "load", Phase.CONFIGURE: "compile", Phase.EXECUTE: "inference"}
# The format counts in microseconds, as floats. Rounding must not make neighbours overlap.
_GAP_NS = 2


def perfetto_json(events: Sequence[Event]) -> str:
    """Returns the trace as JSON text.

    The events of one track must nest, and a device has its own clock, so each back end gets a
    track.
    """
    origin = min((each.start_ns for each in events), default=0)
    tracks: dict[str, int] = {}
    records: list[dict[str, Any]] = []
    for event in sorted(events, key=lambda each: (each.start_ns, -each.duration_ns)):
        info = event.workload
        records.append(
            {
                "name": _MODEL_EVENT_NAMES[event.phase] if info is None else info.op,
                "cat": event.phase.value,
                "ph": "X",
                "ts": (event.start_ns - origin) / 1000,
                "dur": max(event.duration_ns - _GAP_NS, 0) / 1000,
                "pid": 1,
                "tid": tracks.setdefault(_track(event), len(tracks) + 1),
                "args": _details(event),
            }
        )
    names = [("process_name", 0, "sartor"), *(("thread_name", n, x) for x, n in tracks.items())]
    heads = [
        {"name": what, "ph": "M", "pid": 1, "tid": number, "args": {"name": name}}
        for what, number, name in names
    ]
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": heads + records}) + "\n"


def _track(event: Event) -> str:
    if event.phase is not Phase.EXECUTE:
        return "loading"
    if event.workload is None:
        return "inferences"
    return "transfers" if event.workload.descriptor is None else event.workload.backend


def _details(event: Event) -> dict[str, Any]:
    details: dict[str, Any] = {"inference": event.inference, "device_ns": event.device_ns}
    if (info := event.workload) is not None:
        details |= {
            "layer": info.name,
            "backend": info.backend,
            "fused": "+".join(each.name for each in info.fused) or None,
            "inputs": ", ".join(map(terminal.tensor_type, info.inputs)),
            "outputs": ", ".join(map(terminal.tensor_type, info.outputs)),
        }
    return {key: value for key, value in details.items() if value is not None}
