"""Import TLlib or dalib on current torch and numpy, without permanently patching either."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

from cowa_plugin.errors import CowaError, summarize_exception

RESNETS = (
    *("resnet18", "resnet34", "resnet50", "resnet101", "resnet152"),
    *("resnext50_32x4d", "resnext101_32x8d", "wide_resnet50_2", "wide_resnet101_2"),
)


def get_host_library() -> str:
    spec = find_spec("tllib")
    # A directory named tllib in the working directory is found as a namespace package, with no origin.
    return "tllib" if spec and spec.origin else "dalib"


def require_tllib(feature: str) -> None:
    if get_host_library() != "tllib":
        raise CowaError(f"{feature} needs TLlib, but only dalib is installed; see docs/tllib.md")


@cache
def load(path: str) -> Any:
    """Import a module from TLlib, or from dalib if TLlib is not installed.

    Args:
        path: The module's path in TLlib, such as `"alignment.dann"`.

    Returns:
        The module.

    Raises:
        CowaError: If the import fails.
    """
    host = get_host_library()
    if host == "dalib":
        path = path.replace("alignment", "adaptation")
    try:
        with _restore_legacy_names():
            _register_empty_package(host)
            module = import_module(f"{host}.{path}")
            import_module(f"{host}.modules.grl").np = _NumpyWithFloat()  # type: ignore[attr-defined]
    except ImportError as error:
        raise CowaError(f"{host}.{path} cannot be imported: {summarize_exception(error)}") from error
    return module


def _register_empty_package(package: str) -> None:
    """Skip the `__init__` of `package`: TLlib's imports every subpackage, numba and OpenCV."""
    if package not in sys.modules and (spec := find_spec(package)):
        sys.modules[package] = module_from_spec(spec)


class _NumpyWithFloat:
    """A numpy proxy for the gradient reversal module, which calls `np.float`."""

    float = float

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("numpy"), name)


def list_legacy_names() -> list[tuple[dict[str, Any], str, Any]]:
    """Return (namespace, name, value) for the names that TLlib imports and that torch has removed."""
    import torch
    from torch.utils.data import dataset
    from torchvision import models

    urls = {name: models.get_model_weights(name)["IMAGENET1K_V1"].url for name in RESNETS}
    return [
        (vars(dataset), "T_co", dataset._T_co),
        (vars(models.resnet), "model_urls", urls),
        (sys.modules, "torchvision.models.utils", torch.hub),
    ]


@contextmanager
def _restore_legacy_names() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for namespace, name, value in list_legacy_names():
            if name not in namespace:
                namespace[name] = value
                stack.callback(namespace.pop, name)
        yield
