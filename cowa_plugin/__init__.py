"""Source-free domain adaptation with CoWA, as a plugin for Transfer-Learning-Library."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# The module of each public name. It is imported on first use, so that `cowa --help` does not import torch.
_LAZY_IMPORTS = {
    "AdaptedClassifier": "estimator",
    "Adapter": "adapter",
    "CowaError": "errors",
    "adapt": "adapter",
    "evaluate": "evaluator",
    "jmds": "scoring.confidence",
    "load_model": "models.loading",
    "register_backbone": "models.backbones",
    "register_dataset": "data.registry",
    "register_method": "methods",
    "save_model": "models.store",
}
__all__ = list(_LAZY_IMPORTS)


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)
