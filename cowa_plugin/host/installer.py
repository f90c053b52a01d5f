"""Patch the current process, so that TLlib's scripts run with ordinary imports."""

import multiprocessing
import sys
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

from cowa_plugin.host.loader import get_host_library, list_legacy_names, load

_DOWNLOAD_FUNCTION_NAMES = ("download", "download_data", "download_and_extract_archive")


@cache
def install() -> None:
    """Make `import tllib...` work on current Python, torch and numpy, for the rest of the process.

    Call it before the first import from TLlib. It restores the removed names that TLlib uses, skips the
    top-level `__init__` that needs numba, and disables TLlib's dataset downloader. On Linux, it also selects
    the `fork` start method unless one is set, because TLlib's datasets cannot be sent to other workers.

    Raises:
        CowaError: If the host library cannot be imported.
    """
    import numpy

    vars(numpy).update(float=float, int=int)
    for namespace, name, value in list_legacy_names():
        namespace.setdefault(name, value)
    if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) is None:
        multiprocessing.set_start_method("fork")
    datasets = load("vision.datasets")
    datasets.ImageList.parse_data_file = _accept_class_directories(datasets.ImageList.parse_data_file)
    for dataset_class in vars(datasets).values():
        if hasattr(dataset_class, "download_list"):
            dataset_class.download_list = []  # Otherwise `download=False` raises a TypeError.
    # Modules that are imported later take `download` from `_util`, which is patched here too.
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(f"{get_host_library()}.vision.datasets."):
            for name in vars(module).keys() & _DOWNLOAD_FUNCTION_NAMES:
                setattr(module, name, _skip_download)


def _skip_download(*arguments: object, **options: object) -> None:
    """Do nothing. If a file is missing, opening it raises an error with its path."""


def _accept_class_directories(parse_data_file: Callable[..., Any]) -> Callable[..., Any]:
    """Support the official archives, which lack the `image_list` directory that TLlib would download."""
    from torchvision.datasets.folder import IMG_EXTENSIONS, make_dataset

    @wraps(parse_data_file)
    def list_samples(dataset: Any, file_name: str) -> Any:
        directory = Path(dataset.root, Path(file_name).stem)
        if Path(file_name).parent.exists() or not (directory.is_dir() and hasattr(dataset, "CLASSES")):
            return parse_data_file(dataset, file_name)
        if (directory / "images").is_dir():
            directory /= "images"
        class_to_index = {name: index for index, name in enumerate(dataset.CLASSES)}
        return make_dataset(directory, class_to_index, IMG_EXTENSIONS)

    return list_samples
