"""Load a checkpoint as data only, without importing or calling any class or function that it names.

`torch.load(weights_only=True)` reads neither the non-zip format nor pickle protocol 4, so `torch.load` gets
an unpickler that resolves each name from a fixed table.
"""

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cowa_plugin.errors import CowaError, summarize_exception


class _ObjectStub(dict[Any, Any]):
    """Replaces an allowlisted object with a dictionary of its items and attributes."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.update(state if isinstance(state, dict) else {})


class _DtypeStub(_ObjectStub):
    def __init__(self, code: str, *flags: object) -> None:
        self.code = code


class _ArrayStub(list[Any]):
    """Replaces a NumPy array with the flat list of its values."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, dtype, _, content = state
        self.extend(content if isinstance(content, list) else _decode_values(content, dtype))


def _decode_values(content: bytes, dtype: _DtypeStub, *layout: object) -> list[Any]:
    return np.frombuffer(content, dtype.code).tolist()


def _rebuild_tensor(storage: Any, offset: int, size: Any, stride: Any, *autograd_state: object) -> Tensor:
    return torch._utils._rebuild_tensor(storage, offset, size, stride)


def _get_first_argument(value: object, *arguments: object) -> object:
    return value


_FUNCTIONS: dict[str, Callable[..., object]] = {
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._utils._rebuild_parameter": _get_first_argument,
    "torch._utils._rebuild_parameter_with_state": _get_first_argument,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, state: rebuild(*arguments),
    "torch.Size": tuple,
    "torchvision.transforms.functional.InterpolationMode": _get_first_argument,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": dict,
    "collections.defaultdict": lambda *arguments: {},
    "collections.deque": lambda *arguments: [],
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),  # Protocol 2 stores bytes as text.
    "numpy.dtype": _DtypeStub,
    "numpy.core.multiarray.scalar": lambda dtype, content: _decode_values(content, dtype)[0],
    "numpy.core.multiarray._reconstruct": lambda *arguments: _ArrayStub(),
    "numpy.core.numeric._frombuffer": _decode_values,
}
# The objects that training scripts save with the weights. None is imported: each becomes an `_ObjectStub`.
_STUBBED_NAME_PATTERN = re.compile(
    r"(datetime|pathlib|omegaconf|mmengine|mmcv|yacs|easydict|torch\.nn\.modules\.loss)\..+"
    r"|builtins\.(bool|bytearray|complex|dict|float|getattr|int|list|long|range|slice|str|unicode|xrange)"
    r"|\w*lightning[\w.]*\.AttributeDict|argparse\.Namespace|types\.SimpleNamespace|typing\.Any"
    r"|numpy\.ndarray|torch\.(device|Tensor|torch_version\.TorchVersion|storage\.UntypedStorage)"
)
_NPZ_KEY_MAP = {
    "weight": "weight",
    "coef": "weight",
    "bias": "bias",
    "intercept": "bias",
    "classes": "classes",
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Return a new object for each name, since a pickle can set attributes on the result."""
        qualified_name = f"{module}.{name}".replace("__builtin__.", "builtins.").replace("._core.", ".core.")
        if qualified_name in _FUNCTIONS:
            return partial(_FUNCTIONS[qualified_name])
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if _STUBBED_NAME_PATTERN.fullmatch(qualified_name):
            return type("Stub", (_ObjectStub,), {"dtype": torch.uint8})  # `dtype` is for `UntypedStorage`.
        raise CowaError(f"a pickle that would run {qualified_name}")

    def load(self) -> Any:
        load_storage = self.persistent_load

        def load_persistent_object(identifier: Any) -> Any:
            if identifier[0] != "storage":  # The non-zip format also stores the source code of modules.
                raise CowaError("a pickled model")
            return load_storage(identifier)

        self.persistent_load = load_persistent_object  # type: ignore[method-assign]
        return super().load()


_PICKLE_MODULE = SimpleNamespace(
    __name__=__name__,
    Unpickler=_DataUnpickler,
    load=lambda file, **options: _DataUnpickler(file, **options).load(),
)


def _load_linear_head(path: Path) -> dict[str, Any]:
    """Load an `.npz` file with the array names of `nn.Linear` or scikit-learn's `LogisticRegression`."""
    with np.load(path, allow_pickle=False) as file:
        arrays = {
            _NPZ_KEY_MAP[name.rstrip("_")]: file[name] for name in file if name.rstrip("_") in _NPZ_KEY_MAP
        }
    if "weight" not in arrays:
        raise ValueError("a linear head must have an array named weight or coef")
    classes = [str(name) for name in arrays.pop("classes", ())]
    tensors = {name: torch.from_numpy(array.astype(np.float32)) for name, array in arrays.items()}
    return tensors | {"classes": classes}


def is_safetensors_file(path: Path) -> bool:
    """Return whether a JSON header follows the first 8 bytes of `path`, whatever its suffix."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def load_checkpoint_data(path: Path) -> Any:
    """Load a `torch.save` or safetensors file to the CPU, or a linear head from an `.npz` file."""
    try:
        if path.suffix == ".npz":
            return _load_linear_head(path)
        if is_safetensors_file(path):
            return safetensors.torch.load_file(path)
        # Given a buffer instead of a file, torch does not try to extract it as a tar archive.
        with io.BytesIO(path.read_bytes()) as buffer:
            return torch.load(buffer, "cpu", _PICKLE_MODULE, weights_only=False)
    except CowaError as error:
        raise CowaError(f"{path} is {error}; nothing was run. Save only the model's state_dict()") from None
    except MemoryError, PermissionError:
        raise
    except Exception as error:  # The exception type depends on the format and on the corrupt byte.
        raise CowaError(
            f"{path} is not a checkpoint, or is corrupt: {summarize_exception(error)[:200]}"
        ) from None
