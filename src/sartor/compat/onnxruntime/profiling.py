"""Writes a profile in ONNX Runtime's form, which is a list of Chrome's trace events."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import Any

from sartor import Event, Phase, Profiler


def write_profile(profiler: Profiler, prefix: str) -> str:
    """Writes the profile to a file named after `prefix` and the time, and returns that name."""
    runs = [each for each in profiler.events if each.phase is Phase.EXECUTE]
    origin = min((each.start_ns for each in runs), default=0)
    moment = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{time.time_ns() // 10**6 % 1000:03}"
    name = f"{prefix}_{moment}.json"
    Path(name).write_text(json.dumps([_entry(each, origin) for each in runs]), encoding="utf-8")
    return name


def _entry(event: Event, origin: int) -> dict[str, Any]:
    layer = event.workload
    return {
        "cat": "Node" if layer else "Session",
        "name": f"{layer.name}_kernel_time" if layer else "model_run",
        "ph": "X",
        "pid": os.getpid(),
        "tid": event.thread,
        "ts": (event.start_ns - origin) // 1000,
        "dur": event.duration_ns // 1000,
        "args": {"op_name": layer.op, "provider": layer.backend} if layer else {},
    }
