"""Choose the device, and its fastest precision and memory layout."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import nn

from cowa_plugin.errors import CowaError, summarize_exception
from cowa_plugin.models.backbone import Backbone

logger = logging.getLogger(__name__)


def choose_device(name: str | None) -> torch.device:
    """Return the device `name`. The default is CUDA if it is usable, and otherwise the CPU."""
    if name is None:
        return _choose_default_device()
    gpu_count = 0 if name == "cpu" else torch.cuda.device_count()
    choices = ["cpu"]
    if gpu_count:
        choices += ["cuda", *(f"cuda:{index}" for index in range(gpu_count))]
    if name not in choices:
        raise CowaError(f"this machine has no device {name!r}; choose from {', '.join(choices)}")
    # A GPU with an explicit index is not tested, since it may be reserved for a worker process.
    if name == "cuda" and (gpu_error := _find_gpu_error()):
        raise CowaError(f"the GPU cannot be used: {gpu_error}")
    return torch.device(name)


@cache
def _choose_default_device() -> torch.device:
    if not torch.cuda.device_count():
        return torch.device("cpu")
    if gpu_error := _find_gpu_error():
        logger.warning("using the CPU, since the GPU cannot be used: %s", gpu_error)
        return torch.device("cpu")
    return torch.device("cuda")


def _find_gpu_error() -> str:
    """Return the error of a test computation, such as an old driver or full memory, or an empty string."""
    try:
        torch.ones(1, device="cuda").add_(1).item()
    except (AssertionError, RuntimeError) as error:
        return summarize_exception(error)
    return ""


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    has_instructions = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return has_instructions and torch.backends.cpu.get_cpu_capability() == "AVX512"


@contextmanager
def use_device(device: torch.device) -> Iterator[None]:
    """If `device` is a GPU, make it the current device and use deterministic convolutions."""
    if device.type != "cuda":
        yield
        return
    cudnn = torch.backends.cudnn  # `cudnn.flags` would also reset the caller's precision setting.
    previous_flags = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        with torch.cuda.device(device):
            torch.cuda.init()
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = previous_flags


def move_to_device[M: nn.Module](module: M, device: torch.device) -> M:
    """Move `module` to `device`, with bfloat16 and channels-last weights in backbones that allow them."""
    for submodule in module.to(device).modules():
        if isinstance(submodule, Backbone) and submodule.allows_fast_path:
            submodule.use_bfloat16 = has_bfloat16(device) and submodule.supports_bfloat16(device)
            for weight in submodule.parameters():
                if weight.ndim == 4:
                    weight.data = weight.data.to(memory_format=torch.channels_last)
    return module


def restore_module[M: nn.Module](module: M, device: torch.device) -> M:
    """Move `module` to `device`, and restore float32 and the contiguous layout that users expect."""
    for submodule in module.to(device).modules():
        if isinstance(submodule, Backbone):
            submodule.use_bfloat16 = False
    for weight in module.parameters():
        weight.data = weight.data.contiguous()
    return module
