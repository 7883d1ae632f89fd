"""A linear layer's weight, prepacked into panels for the GEMM and losslessly compressed."""

import ctypes
from dataclasses import dataclass, replace
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from usd.core.memory import use_huge_pages
from usd.kernels.cpu import gemm_microkernel as microkernel
from usd.kernels.cpu.dtypes import BF16, DTYPE_CODES
from usd.kernels.cpu.gemm_microkernel import BF12, GROUP_WEIGHTS, PANEL_WIDTH, WEIGHTS_PER_WORD
from usd.kernels.cpu.runtime.compile_cache import compile_kernel
from usd.kernels.cpu.runtime.simd import int64_ptr, uint16_ptr

WEIGHT_FORMATS = DTYPE_CODES | {torch.uint8: microkernel.INT8}
CHUNK_ROWS = 128  # Rows of a panel that are summed separately. They stay in L1 for all tiles.
WEIGHTS_PER_OUTLIER = 128  # With more than one outlier in this many weights, bf16 is kept.
CODEBOOK_SAMPLE_SIZE = 1 << 15


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """Immutable. Weights beyond `in_features` and `out_features` are padding."""

    dtype: torch.dtype
    fmt: int
    out_features: int
    in_features: int
    row_count: int  # Of each panel.
    data: Tensor  # [panels, row_count, PANEL_WIDTH, weights per word], as bytes
    codebook: Tensor | None = None  # BF12: [16] uint8, the most frequent high bytes
    outliers: Tensor | None = None  # BF12: [count, 2] int16, an index in a chunk and its weight
    outlier_offsets: Tensor | None = None  # BF12: [chunks + 1] int64, each chunk's first outlier

    @staticmethod
    def pack(weight: Tensor) -> "PackedWeight":
        """Pack a `weight` of [out_features, in_features]."""
        fmt = WEIGHT_FORMATS.get(weight.dtype)
        if fmt is None or weight.dim() != 2 or not weight.is_cpu or not weight.numel():
            raise ValueError("weight must be a CPU matrix of bf16, fp16, fp32 or uint8, not empty")
        out_features, in_features = weight.shape
        line_weights = microkernel.LINE_WORDS * WEIGHTS_PER_WORD[fmt]
        padding = (0, -in_features % line_weights, 0, -out_features % PANEL_WIDTH)
        padded = torch.nn.functional.pad(weight, padding) if any(padding) else weight
        if WEIGHTS_PER_WORD[fmt] > 1:
            padded = padded.contiguous()
            padded = (padded.clone() if padded.storage_offset() % 4 else padded).view(torch.int32)
        data, row_count = _allocate_bytes(padded.nbytes), padded.shape[1]
        panels = padded.unflatten(0, (-1, PANEL_WIDTH)).mT  # [panels, row_count, PANEL_WIDTH]
        data.view(padded.dtype).view(panels.shape).copy_(panels)
        packed = PackedWeight(weight.dtype, fmt, out_features, in_features, row_count, data)
        if fmt == BF16 and microkernel.HAS_BYTE_SHUFFLE:
            packed = _compress(packed)
        use_huge_pages(packed.data.data_ptr(), packed.data.nbytes)  # Now for both ends as well.
        return packed

    def unpack(self) -> Tensor:
        """Return the original weight, bit for bit."""
        data = self.data
        if self.fmt == BF12:
            data = data.new_empty(len(data) // 3 * 4)
            _convert_bf12(self, data, compress=False)
        shape = (-1, self.row_count, PANEL_WIDTH, WEIGHTS_PER_WORD[self.fmt])
        padded = data.view(self.dtype).view(shape).transpose(1, 2).flatten(2).flatten(0, 1)
        weight = padded[: self.out_features, : self.in_features]
        return weight.clone(memory_format=torch.contiguous_format)


def _allocate_bytes(size: int) -> Tensor:
    data = torch.empty(size, dtype=torch.uint8, device="cpu")
    use_huge_pages(data.data_ptr(), size)
    return data


def _compress(packed: PackedWeight) -> PackedWeight:
    """Return a BF16 weight as BF12, or unchanged if it would have too many outliers."""
    data, weight_count = packed.data, len(packed.data) // 2
    # An odd stride samples all outputs of a panel.
    high_bytes = data[1 :: 2 * (weight_count // CODEBOOK_SAMPLE_SIZE | 1)]
    chunk_count = -(-packed.out_features // PANEL_WIDTH) * -(-packed.row_count // CHUNK_ROWS)
    outliers = data.new_empty((weight_count // WEIGHTS_PER_OUTLIER, 2), dtype=torch.int16)
    compressed = replace(
        packed,
        fmt=BF12,
        data=_allocate_bytes(weight_count // 2 * 3),
        codebook=high_bytes.bincount(minlength=256).argsort(stable=True)[-16:].to(torch.uint8),
        outliers=outliers,
        outlier_offsets=data.new_zeros(chunk_count + 1, dtype=torch.int64),
    )
    count = _convert_bf12(compressed, data, compress=True)
    return packed if count < 0 else replace(compressed, outliers=outliers[:count].clone())


def _convert_bf12(packed: Any, bf16_data: Tensor, compress: bool) -> int:
    """Fill the BF12 `packed` from `bf16_data` if `compress`, or else the reverse."""
    tensors = bf16_data, packed.data, packed.codebook, packed.outliers, packed.outlier_offsets
    sizes = -(-packed.out_features // PANEL_WIDTH), packed.row_count, len(packed.outliers)
    args = (ctypes.c_int64 * 9)(*map(Tensor.data_ptr, tensors), *sizes, compress)
    return compile_kernel(_convert_kernel).ctypes(ctypes.addressof(args))


def _convert_kernel(address: Any) -> int:
    """Return the number of outliers, or -1 if it exceeds `capacity`."""
    args: Any = numba.carray(address, 9, np.int64)
    bf16, bf12, codebook, outliers, offsets, panel_count, row_count, capacity, compress = args
    entries: Any = numba.carray(uint16_ptr(outliers), (capacity, 2))
    chunk_count, outlier_count = (row_count + CHUNK_ROWS - 1) // CHUNK_ROWS, 0
    for chunk in range(panel_count * chunk_count):
        chunk_rows = min(CHUNK_ROWS, row_count - chunk % chunk_count * CHUNK_ROWS)
        weights, weight_count = uint16_ptr(bf16), chunk_rows * PANEL_WIDTH * WEIGHTS_PER_WORD[BF12]
        for start in range(0, weight_count, GROUP_WEIGHTS):
            if not compress:
                microkernel.decompress_group(bf12, codebook, bf16 + 2 * start)
            elif microkernel.compress_group(bf16 + 2 * start, codebook, bf12):
                for index in range(start, start + GROUP_WEIGHTS):
                    if not microkernel.is_in_codebook(codebook, weights[index] >> 8):
                        if outlier_count == capacity:
                            return -1
                        entries[outlier_count, 0], entries[outlier_count, 1] = index, weights[index]
                        outlier_count += 1
            bf12 += GROUP_WEIGHTS // 2 * 3
        if compress:
            int64_ptr(offsets)[chunk + 1] = outlier_count
        else:
            for entry in range(int64_ptr(offsets)[chunk], int64_ptr(offsets)[chunk + 1]):
                weights[entries[entry, 0]] = entries[entry, 1]
        bf16 += 2 * weight_count
    return outlier_count
