"""A simulated accelerator for machines without a GPU: `meta` tensors backed by CPU storage.

Like CUDA, it raises an error if an operation mixes device and CPU tensors, or converts a device tensor to
NumPy. It also records each operation that would synchronize the CPU with a GPU.
"""

import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
CPU_STORAGES = weakref.WeakKeyDictionary()  # Maps each `meta` storage to its CPU storage.
aten = torch.ops.aten
INDEXING_OPERATORS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# These return a Python scalar, or a tensor whose shape depends on the input values.
SYNCHRONIZING_OPERATORS = (
    aten._local_scalar_dense,
    aten.equal,
    aten.nonzero,
    aten._unique2,
    aten.bincount,
    aten.masked_select,
)


def _create_storage_view(storage, template):
    view = torch.empty(0, dtype=template.dtype, device=storage.device)
    return view.set_(storage, template.storage_offset(), template.shape, template.stride())


class SimulatedDeviceMode(TorchDispatchMode):
    """Runs operations on `meta` tensors on the CPU, and lists those that synchronize in `sync_operations`."""

    def __init__(self):
        super().__init__()
        self.sync_operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        operator = operation.overloadpacket
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        tensors = [tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, torch.Tensor)]
        device_tensors = [tensor for tensor in tensors if tensor.is_meta]
        is_output_on_device = kwargs["device"] == DEVICE if kwargs.get("device") else bool(device_tensors)
        if not (device_tensors or is_output_on_device):
            return operation(*args, **kwargs)
        self._check_operation(
            operator, args, kwargs, [tensor for tensor in tensors if not tensor.is_meta], is_output_on_device
        )
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        cpu_views = {
            id(tensor): _create_storage_view(CPU_STORAGES[tensor.untyped_storage()], tensor)
            for tensor in device_tensors
        }
        input_tensors = {id(cpu_views.get(id(tensor), tensor)): tensor for tensor in tensors}
        device_storages = {
            cpu_views[id(tensor)].untyped_storage(): tensor.untyped_storage() for tensor in device_tensors
        }

        def wrap_result(result):
            if id(result) in input_tensors:  # An in-place operation, which may also resize its tensor.
                input_tensor = input_tensors[id(result)]
                if input_tensor.shape != result.shape:
                    input_tensor.resize_(result.shape)
                return input_tensor
            if not is_output_on_device:
                return result
            storage = result.untyped_storage()
            if storage not in device_storages:
                device_storages[storage] = torch.UntypedStorage(storage.nbytes(), device=DEVICE)
                CPU_STORAGES[device_storages[storage]] = storage
            return _create_storage_view(device_storages[storage], result)

        args, kwargs = tree_map_only(
            torch.Tensor, lambda tensor: cpu_views.get(id(tensor), tensor), (args, kwargs)
        )
        return tree_map_only(torch.Tensor, wrap_result, operation(*args, **kwargs))

    def _check_operation(self, operator, args, kwargs, cpu_tensors, is_output_on_device):
        if operator in (aten._to_copy, aten.copy_):
            synchronizes = (cpu_tensors or not is_output_on_device) and not (
                kwargs.get("non_blocking") or args[-1] is True
            )
        elif operator in INDEXING_OPERATORS and args[0].is_meta:
            indices = [tensor for tensor in args[1] if tensor is not None]
            is_fill = operator != aten.index and not args[2].ndim and len(indices) == 1
            synchronizes = any(
                not tensor.is_meta or (tensor.dtype == torch.bool and not is_fill) for tensor in indices
            )
        elif any(tensor.ndim for tensor in cpu_tensors):
            raise RuntimeError(f"{operator} was given tensors on two devices")
        else:
            synchronizes = operator in SYNCHRONIZING_OPERATORS
        if synchronizes:
            self.sync_operations.append(str(operator))


class TensorLiteralMode(TorchFunctionMode):
    """Creates literals on the CPU and copies them, since PyTorch discards the values of `meta` literals."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if function is torch.Tensor.new_tensor and args[0].is_meta:
            return torch.tensor(args[1], dtype=args[0].dtype).to(DEVICE)
        if function is torch.Tensor.__setitem__ and args[0].is_meta and not torch.is_tensor(args[2]):
            return function(*args[:2], args[0].new_full((), args[2]))
        return function(*args, **kwargs)
