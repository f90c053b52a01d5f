"""The library versions and hardware that produced a result."""

import platform
import re
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import torch

from cowa_plugin import __version__, host
from cowa_plugin.engine.device import has_bfloat16

_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow")


def describe_hardware(device: torch.device) -> str:
    precision = "bfloat16" if has_bfloat16(device) else "float32"
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, {precision}"
    cpuinfo_path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo_path.read_text() if cpuinfo_path.exists() else "")
    cpu_name = match[1] if match else platform.machine()
    return f"{cpu_name}, {torch.get_num_threads()} threads, {precision}"


def collect_provenance(device: torch.device) -> dict[str, str]:
    return {
        "cowa_plugin": __version__,
        "python": platform.python_version(),
        **{name: version(name) for name in _LIBRARIES},
        "host": host.get_host_library(),
        "hardware": describe_hardware(device),
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
    }
