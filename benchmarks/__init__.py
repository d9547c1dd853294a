"""Sartor beside other engines. Each benchmark is a module to run: `make bench BENCHMARK=models`."""

import os
import sys

# Neither peer may send usage reports. OpenVINO goes without if the import of its reporter fails.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
