"""A small SIMD layer over LLVM's portable vectors, for the inner loops of kernels.

An `@intrinsic` function runs once, while Numba compiles, and emits instructions through an
`IRBuilder`. So its Python loops are unrolled, and its lists of values end up in registers. LLVM
splits a vector of any length into native ones. Nothing here lets it reassociate a sum.

Memory is accessed by address: an integer that counts bytes.
"""

import inspect
import math
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numba
from llvmlite import ir
from numba import extending
from numba.core import cgutils, codegen, config

_OVERRIDE = config.CPU_FEATURES  # type: ignore[attr-defined]
_FEATURES = (codegen.get_host_cpu_features() if _OVERRIDE is None else _OVERRIDE).split(",")
if config.DISABLE_JIT:  # type: ignore[attr-defined]
    raise ImportError("The CPU kernels need Numba's compiler, which NUMBA_DISABLE_JIT turns off.")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
if not (IS_ARM or {"+avx", "+fma", "+f16c"} <= set(_FEATURES)):  # NUMBA_ENABLE_AVX=0 hides AVX.
    raise ImportError(
        "The CPU kernels need a 64-bit ARM, or an x86 processor with AVX, FMA and F16C enabled."
    )

LANES = 4 if IS_ARM else 16 if "+avx512f" in _FEATURES else 8  # Floats in a register.
REGISTER_COUNT = 16 if LANES == 8 else 32
HAS_BF16_DOT = LANES == 16 and "+avx512bf16" in _FEATURES
# x86's byte shuffle and byte multiply-add, at the full register width.
HAS_X86_BYTE_OPS = {16: "+avx512bw", 8: "+avx2"}.get(LANES) in _FEATURES
HAS_VNNI = {16: "+avx512vnni", 8: "+avxvnni"}.get(LANES) in _FEATURES
CACHE_LINE = 64  # Bytes.

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()

# For a kernel's subroutines, which allocate nothing, raise nothing and have no Python caller.
_OPTIONS: Any = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
jit: Callable[[Callable[..., Any]], Any] = numba.njit(error_model="numpy", **_OPTIONS)
jit_inline: Callable[[Callable[..., Any]], Any] = numba.njit(inline="always")


class _BFloat(ir.Type):  # llvmlite has no name for LLVM's type.
    def _to_string(self) -> str:
        return "bfloat"


_BF16 = _BFloat()


def _define_operator(integer_op: str = "", float_op: str = "") -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        emit = getattr(self.llvm, float_op if self.element == F32 else integer_op)
        return self.wrap(emit(self.raw, self.coerce(other).raw))

    return apply


@dataclass(frozen=True)
class Value:
    """A scalar or a vector of the compiled program. Operators work lane by lane."""

    llvm: Any  # llvmlite's builder.
    raw: Any

    __add__ = __radd__ = _define_operator("add", "fadd")
    __mul__ = __rmul__ = _define_operator("mul", "fmul")
    __sub__ = _define_operator("sub", "fsub")
    __floordiv__, __truediv__ = _define_operator("sdiv"), _define_operator(float_op="fdiv")
    __and__, __or__ = _define_operator("and_"), _define_operator("or_")
    __lshift__, __rshift__ = _define_operator("shl"), _define_operator("lshr")  # Logical shifts.

    @property
    def lanes(self) -> int:
        return getattr(self.raw.type, "count", 1)

    @property
    def element(self) -> Any:
        return getattr(self.raw.type, "element", self.raw.type)

    def wrap(self, raw: Any) -> "Value":
        return Value(self.llvm, raw)

    def coerce(self, other: Any) -> "Value":
        """Return `other` in this value's shape: a number or a scalar is broadcast."""
        if not isinstance(other, Value):
            return self.wrap(ir.Constant(self.raw.type, other))
        return other.broadcast(self.lanes) if other.lanes < self.lanes else other

    def broadcast(self, lanes: int) -> "Value":
        vector = self.convert("bitcast", self.element, 1)
        return vector.shuffle(vector, [0] * lanes)

    def shuffle(self, other: "Value", indices: Iterable[int]) -> "Value":
        """Return the lanes at `indices` of the concatenation of `self` and `other`."""
        mask = IRBuilder(self.llvm).constant(I32, indices)
        return self.wrap(self.llvm.shuffle_vector(self.raw, other.raw, mask.raw))

    def cast(self, instruction: str, result_type: Any) -> "Value":
        return self.wrap(getattr(self.llvm, instruction)(self.raw, result_type))

    def convert(self, instruction: str, element: Any, lanes: int = 0) -> "Value":
        """Cast to a vector of `element`, by default with the same number of lanes."""
        return self.cast(instruction, ir.VectorType(element, lanes or self.lanes))

    def compare(self, predicate: str, other: Any) -> "Value":
        emit = self.llvm.fcmp_ordered if self.element == F32 else self.llvm.icmp_signed
        return self.wrap(emit(predicate, self.raw, self.coerce(other).raw))

    def __lt__(self, other: Any) -> "Value":
        return self.compare("<", other)

    def select(self, if_true: Any, if_false: "Value") -> "Value":
        return self.wrap(self.llvm.select(self.raw, if_false.coerce(if_true).raw, if_false.raw))

    def maximum(self, other: Any) -> "Value":
        return (self < other).select(other, self)

    def call(self, name: str, *others: "Value", returns: Any = None) -> "Value":
        """Call `llvm.<name>(self, *others)`, whose type is `returns`, or else that of `self`."""
        operands = [self.raw, *(other.raw for other in others)]
        signature = ir.FunctionType(returns or self.raw.type, [value.type for value in operands])
        function = cgutils.get_or_insert_function(self.llvm.module, signature, f"llvm.{name}")
        return self.wrap(self.llvm.call(function, operands))

    def fma(self, factor: Any, addend: Any) -> "Value":
        """Return `self * factor + addend`, rounded once."""
        return self.call(f"fma.v{self.lanes}f32", self.coerce(factor), self.coerce(addend))

    def add_bf16_dot(self, left: "Value", right: "Value") -> "Value":
        """Add to each lane the dot product of the bf16 pairs in that lane of `left` and `right`."""
        pairs = [self.coerce(value).convert("bitcast", _BF16, 32) for value in (left, right)]
        return self.call("x86.avx512bf16.dpbf16ps.512", *pairs)

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduce all lanes to a scalar, by repeatedly combining the two halves."""
        if self.lanes == 1:
            return self.wrap(self.llvm.extract_element(self.raw, I32(0)))
        half = self.lanes // 2
        low, high = (self.shuffle(self, range(start, start + half)) for start in (0, half))
        return combine(low, high).reduce(combine)

    def exp2(self) -> "Value":
        """Return 2 ** x for x below 128, to fp32 precision. It is 0 from -127 down."""
        x, magic = self.maximum(-127.0), 1.5 * 2**23 + 127
        shifted = x + magic  # Rounds x, and leaves the exponent of 2 ** x in the lowest bits.
        fraction, series = x - (shifted - magic), x.coerce(math.log(2) ** 6 / math.factorial(6))
        for power in reversed(range(6)):
            series = series.fma(fraction, math.log(2) ** power / math.factorial(power))
        return series * (shifted.convert("bitcast", I32) << 23).convert("bitcast", F32)


@dataclass(frozen=True)
class IRBuilder:
    """Emits constants, memory accesses and control flow."""

    llvm: Any

    def constant(self, element: Any, values: Iterable[float]) -> Value:
        lanes = list(values)
        return Value(self.llvm, ir.VectorType(element, len(lanes))(lanes))

    def load(self, address: Value, lanes: int = LANES, element: Any = F32) -> Value:
        pointer = self.llvm.inttoptr(address.raw, ir.VectorType(element, lanes).as_pointer())
        return address.wrap(self.llvm.load(pointer, align=1))

    def store(self, address: Value, value: Value) -> None:
        pointer = self.llvm.inttoptr(address.raw, value.raw.type.as_pointer())
        self.llvm.store(value.raw, pointer, align=1)

    def prefetch(self, address: Value) -> None:
        """Prefetch one cache line. Any `address` is safe."""
        options = (address.wrap(I32(option)) for option in (0, 3, 1))  # Read, all levels, data.
        pointer = address.cast("inttoptr", cgutils.voidptr_t)
        pointer.call("prefetch.p0", *options, returns=ir.VoidType())

    @contextmanager
    def loop(self, start: Any, end: Value, step: int = 1) -> Iterator[Value]:
        bounds = end.coerce(start).raw, end.raw, I64(step)
        with cgutils.for_range_slice(self.llvm, *bounds) as (index, _):
            yield end.wrap(index)
        # These loops are short and vectorized by hand, so LLVM's loop passes only cost time.
        module, back_edge = self.llvm.module, index.incomings[-1][1].terminator
        hints = [
            module.add_metadata(["llvm.loop.unroll.disable"]),
            module.add_metadata(["llvm.loop.isvectorized", I32(1)]),
        ]
        node = ir.MDValue(module, hints, name=str(len(module.metadata)))
        node.operands = (node, *hints)  # LLVM requires the first operand to be the node itself.
        back_edge.set_metadata("llvm.loop", node)

    def switch(self, value: Value, cases: Iterable[int]) -> Iterator[int]:
        """Emit the caller's loop body once for each of `cases`. The one equal to `value` runs."""
        for case in cases:
            with self.llvm.if_then(value.compare("==", case).raw):
                yield case

    def variable(self, value: Value) -> Value:
        """Return a mutable copy of `value` for `get` and `set`. LLVM keeps it in a register."""
        return value.wrap(cgutils.alloca_once_value(self.llvm, value.raw))

    def get(self, variable: Value) -> Value:
        return variable.wrap(self.llvm.load(variable.raw))

    def set(self, variable: Value, value: Value) -> None:
        self.llvm.store(value.raw, variable.raw)


def intrinsic(return_type: Any = numba.void) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from compiled code, with int64 and fp32 arguments.

    An argument that is annotated `int` must be a compile-time constant, and `emit` gets its value.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        _, *parameters = inspect.signature(emit).parameters.values()
        is_literal = [parameter.annotation is int for parameter in parameters]

        def generate(context: Any, llvm: Any, signature: Any, args: Any) -> Any:
            values = (
                arg_type.literal_value if literal else Value(llvm, arg)
                for literal, arg_type, arg in zip(is_literal, signature.args, args, strict=True)
            )
            result = emit(IRBuilder(llvm), *values)
            if result is None:
                return context.get_dummy_value()
            if isinstance(return_type, numba.types.CPointer):
                return llvm.inttoptr(result.raw, context.get_value_type(return_type))
            return result.raw

        def infer_types(builder: Any, *arg_types: Any) -> Any:
            return return_type(*map(_infer_parameter_type, arg_types, is_literal)), generate

        infer_types.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        infer_types.__name__ = emit.__name__
        return extending.intrinsic(prefer_literal=any(is_literal))(infer_types)

    return decorate


def _infer_parameter_type(arg_type: Any, is_literal: bool) -> Any:
    if is_literal:
        return arg_type
    return numba.float32 if isinstance(arg_type, numba.types.Float) else numba.int64


def _define_pointer_cast(element_type: Any) -> Any:
    return intrinsic(numba.types.CPointer(element_type))(lambda builder, address: address)


# Each turns an address into a pointer that compiled code can index.
int64_ptr, uint16_ptr = _define_pointer_cast(numba.int64), _define_pointer_cast(numba.uint16)
fp32_ptr = _define_pointer_cast(numba.float32)


@intrinsic()
def prefetch(builder: IRBuilder, address: Value, byte_count: Value) -> None:
    with builder.loop(address & -CACHE_LINE, address + byte_count, CACHE_LINE) as line:
        builder.prefetch(line)


@intrinsic(numba.int64)
def fetch_add(builder: IRBuilder, counter: Value) -> Value:
    """Atomically add 1 to the int64 at the address `counter`, and return its previous value."""
    pointer = builder.llvm.inttoptr(counter.raw, I64.as_pointer())
    return counter.wrap(builder.llvm.atomic_rmw("add", pointer, I64(1), "monotonic"))
