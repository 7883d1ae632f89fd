"""A device whose tensors hold CPU data. Like a GPU, it rejects operators that mix in host
tensors, and needs a host sync for each readback. It counts those syncs.

Importing this registers the device with torch permanently, so its tests need their own process.
"""

import warnings

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.simulated import cuda

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("sim", cuda.MODULE)
DEVICE, HOST = torch.device("sim", 0), torch.device("cpu")

COMPOSITE_OPS = {aten.to, aten.type_as, aten.contiguous}  # Not decomposed in inference mode.
INDEX_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
SYNC_OPS = {aten.item, aten.is_nonzero}
SYNC_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class State:
    sync_count = 0
    is_apple = False  # It then has no float64, and a non-blocking copy reads its source later.


def synchronize_host():
    State.sync_count += 1
    cuda.check_sync_allowed()
    if cuda.MODULE.get_sync_debug_mode():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if State.is_apple and host.dtype == torch.float64:
            raise TypeError("the device has no float64")
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        with torch.inference_mode(False):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, host.shape, **layout, dtype=host.dtype, device=DEVICE
            )
        tensor.host = host
        return tensor

    def __tensor_flatten__(self):
        return ["host"], None

    def __deepcopy__(self, memo):
        clone = SimulatedTensor(self.host.clone())
        return torch.nn.Parameter(clone) if isinstance(self, torch.nn.Parameter) else clone

    def __repr__(self):
        return f"SimulatedTensor({self.host})"

    def tolist(self):
        synchronize_host()
        return self.host.tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch_operator(operator, *args, **(kwargs or {}))


def unwrap_tensors(values):
    return pytree.tree_map_only(SimulatedTensor, lambda tensor: tensor.host, values)


def dispatch_operator(operator, *args, **kwargs):
    if operator.overloadpacket in COMPOSITE_OPS:
        return operator.decompose(*args, **kwargs)
    tensors = [tensor for tensor in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(tensor)]
    is_to_host = kwargs.get("device") == HOST
    if _needs_host_sync(operator, args, kwargs, tensors) or (
        is_to_host and operator is aten._to_copy.default
    ):
        synchronize_host()
    host_args, host_kwargs = unwrap_tensors(
        (args, kwargs | ({"device": HOST} if "device" in kwargs else {}))
    )
    result = operator(*host_args, **host_kwargs)
    cuda.record_operator(operator, host_args, host_kwargs, result)
    if is_to_host:
        return result
    mutated = {
        id(unwrap_tensors(tensor)): tensor for tensor in tensors if operator._schema.is_mutable
    }
    return pytree.tree_map_only(
        torch.Tensor,
        lambda tensor: mutated[id(tensor)] if id(tensor) in mutated else SimulatedTensor(tensor),
        result,
    )


def _needs_host_sync(operator, args, kwargs, tensors):
    host_tensors = [
        tensor for tensor in tensors if not isinstance(tensor, SimulatedTensor) and tensor.dim()
    ]
    if operator is aten.copy_.default:
        target, _, non_blocking = (*args, kwargs.get("non_blocking", False))[:3]
        if non_blocking and host_tensors and State.is_apple:
            raise RuntimeError("the device would read host memory that may have been freed")
        return not isinstance(target, SimulatedTensor) or bool(host_tensors and not non_blocking)
    if operator.overloadpacket in INDEX_OPS:
        indices = [tensor for tensor in args[1] if tensor is not None]
        if isinstance(args[0], SimulatedTensor) and set(map(id, host_tensors)) <= set(
            map(id, indices)
        ):
            return bool(host_tensors) or any(tensor.dtype == torch.bool for tensor in indices)
    if host_tensors:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
    return operator.overloadpacket in SYNC_OPS or bool(SYNC_TAGS & set(operator.tags))


def _copy_from(source, target, non_blocking=False):
    return dispatch_operator(aten.copy_.default, target, source, non_blocking)


def _make_factory(operator):
    return lambda *args, **kwargs: dispatch_operator(operator, *args, **kwargs)


# torch creates all other tensors through these. Unlike a dispatch mode, they apply in every thread.
_library = torch.library.Library("aten", "IMPL")
_library.impl(aten._copy_from.default, _copy_from, "PrivateUse1")
for _operator in (aten.empty.memory_format, aten.empty_strided.default):
    _library.impl(_operator, _make_factory(_operator), "PrivateUse1")
for _operator in (aten.arange.default, aten.arange.start, aten.arange.start_step):
    _library.impl(_operator, _make_factory(_operator), "PrivateUse1")
