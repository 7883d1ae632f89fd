"""The CPU's analogue of a CUDA graph: a tensor function, replayed without its Python code.

Between its matmuls, a small forward pass spends its time in modules, decorators and views. A graph
holds only the operators and kernels that compute something. Each of their tensors has a static
buffer, so that views cost nothing and kernels are bound once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from usd.kernels.cpu.runtime.bound_calls import BoundKernel, KernelBinder, record_kernels

# A replay checks no shapes, so it supports only operators whose output shapes ignore values.
_OUT_OPS = {"add", "sub", "mul", "div", "neg", "pow", "rsqrt", "tanh", "cos", "sin", "cat"}
_COPY_OPS = {"to", "_to_copy", "type_as", "clone", "contiguous", "reshape", "flatten"}
_OTHER_OPS = {
    *("embedding", "index", "linear", "addmm", "matmul", "bmm", "stack", "repeat_interleave"),
    *("layer_norm", "rms_norm", "mean", "gelu", "silu", "relu", "sigmoid", "square", "clamp"),
    *("add_", "mul_", "copy_", "zeros", "ones", "arange"),
}
_SUPPORTED_OPS = _OUT_OPS | _COPY_OPS | _OTHER_OPS
_ALLOCATION_OPS = {"empty", "new_empty", "empty_like"}
_VALUE_READS = {"tolist", "numpy", "__array__"}  # These bypass the dispatcher.
_Node = tuple[BoundKernel, list[Tensor]]  # The kernel has only addresses, so the node owns tensors.


class CpuGraph:
    def __init__(self, inputs: Sequence[Tensor], nodes: Sequence[_Node], output: Tensor) -> None:
        self._inputs, self._nodes, self._output = inputs, nodes, output

    def are_inputs_new(self, *inputs: Tensor) -> bool:
        """Return whether each of `inputs` differs from its value in the last run."""
        return not any(map(torch.equal, self._inputs, inputs))

    def __call__(self, *inputs: Tensor) -> Tensor:
        for buffer, value in zip(self._inputs, inputs, strict=True):
            buffer.copy_(value)
        for kernel, _ in self._nodes:
            kernel()
        return self._output.clone()


def capture_cpu_graph(
    function: Callable[..., Tensor], *inputs: Tensor
) -> tuple[Tensor, CpuGraph | None]:
    """Return `function(*inputs)` and its graph, or None if it uses an unsupported operator."""
    static_inputs, recorder = [tensor.clone() for tensor in inputs], _Recorder()
    with record_kernels(recorder.record_kernel), _ValueReadDetector(recorder), recorder:
        output = function(*static_inputs)
    if not recorder.is_replayable:
        return output, None
    try:
        return output, CpuGraph(static_inputs, *_plan_buffers(recorder, output))
    except (RuntimeError, TypeError, ValueError):  # A memory layout that a call can't be bound to.
        return output, None


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[KernelBinder, tuple[Tensor, ...]]] = []
        self.intermediates: dict[int, Tensor] = {}  # By address. Kept alive, so none is reused.
        self.is_replayable, self.in_kernel = True, False

    def record_kernel(self, bind: KernelBinder, tensors: tuple[Tensor, ...]) -> None:
        self.calls.append((bind, tensors))
        self.in_kernel = True
        bind(*tensors)()
        self.in_kernel = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.is_replayable and not self.in_kernel:
            self.is_replayable = self._record_op(op, args, kwargs or {}, result=result)
        return result

    def _record_op(self, op: Any, args: Any, kwargs: Any, result: Any) -> bool:
        """Record a call of `op` if it computes something. Return False if it is unsupported."""
        name = op.overloadpacket.__name__
        inputs, outputs = _find_tensors([args, [*kwargs.values()]]), _find_tensors(result)
        if not outputs or not all(map(_is_dense, [*inputs, *outputs])):
            return False
        input_addresses = set(map(_get_address, inputs))
        if not name.endswith("_") and input_addresses.issuperset(map(_get_address, outputs)):
            return True  # A view, or the input itself.
        if _get_address(outputs[0]) not in input_addresses:
            self.intermediates[_get_address(outputs[0])] = outputs[0]
        if name in _ALLOCATION_OPS:
            return True
        has_mask = any(tensor.dtype in (torch.bool, torch.uint8) for tensor in inputs)
        if has_mask or not isinstance(result, Tensor) or name not in _SUPPORTED_OPS:
            return False
        self.calls.append((partial(_bind_op, op, name, args, kwargs), (*inputs, result)))
        return True


class _ValueReadDetector(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _VALUE_READS and not self._recorder.in_kernel:
            self._recorder.is_replayable = False
        return func(*args, **(kwargs or {}))


def _bind_op(op: Any, name: str, args: Any, kwargs: Any, *tensors: Tensor) -> BoundKernel:
    """Return `op` with `tensors` substituted in `args` and `kwargs`. The last is its output."""
    *inputs, out = tensors
    args, values = _replace_tensors([args, [*kwargs.values()]], iter(inputs))
    kwargs = dict(zip(kwargs, values, strict=True))
    if name in _OUT_OPS:
        return partial(getattr(torch, name), *args, **kwargs, out=out)
    if name in _COPY_OPS:
        return partial(out.view(args[0].shape).copy_, args[0])
    if name.endswith("_"):
        return partial(op, *args, **kwargs)
    return lambda: out.copy_(op(*args, **kwargs))


def _plan_buffers(recorder: _Recorder, output: Tensor) -> tuple[list[_Node], Tensor]:
    """Return the calls and `output`, bound to a few reused buffers that stay in the CPU's cache."""
    calls = list(enumerate(recorder.calls))
    last_use = {_get_address(tensor): index for index, (_, tensors) in calls for tensor in tensors}
    last_use[_get_address(output)] = len(calls)
    buffers: dict[int, Tensor] = {}  # By the address of the recorded tensor.
    free: dict[int, list[Tensor]] = defaultdict(list)  # By size in bytes.

    def relocate_tensor(tensor: Tensor) -> Tensor:
        if (address := _get_address(tensor)) not in recorder.intermediates:
            return tensor  # A weight, a constant or an input.
        if address not in buffers:
            size = tensor.untyped_storage().nbytes()
            buffer = free[size].pop() if free[size] else torch.empty(size, dtype=torch.uint8)
            buffers[address] = buffer
        elements = buffers[address].view(tensor.dtype)
        return elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    nodes = []
    for index, (bind, tensors) in calls:
        relocated = [relocate_tensor(tensor) for tensor in tensors]
        nodes.append((bind(*relocated), relocated))
        for address in map(_get_address, tensors):
            if last_use[address] == index and address in buffers:
                free[len(buffers[address])].append(buffers.pop(address))
    return nodes, relocate_tensor(output)


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _find_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _find_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _replace_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [_replace_tensors(item, tensors) for item in value]
    return next(tensors) if isinstance(value, Tensor) else value
