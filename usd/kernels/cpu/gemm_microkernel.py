"""The inner loops of the GEMM. Each result depends only on its own token's inputs.

A word is the 32 bits that one lane multiplies at once: an fp32, or, where the processor has a dot
instruction for them, two bf16 or four bytes. A panel holds the weights of PANEL_WIDTH outputs, as
rows of one word per output. A tile is up to TILE_TOKENS tokens, whose accumulators for a panel all
fit in registers.
"""

import operator

import numba
from llvmlite import ir

from usd.kernels.cpu.dtypes import BF16, DTYPE_CODES, ITEM_SIZES, from_fp32, to_fp32
from usd.kernels.cpu.runtime import simd
from usd.kernels.cpu.runtime.simd import CACHE_LINE, F32, I8, I16, I32, I64, LANES, IRBuilder, Value

VECTOR_BYTES = 4 * LANES
PANEL_WIDTH, ROW_BYTES = 2 * LANES, 2 * VECTOR_BYTES  # A panel's row of words is two vectors.
TILE_TOKENS = 3 * simd.REGISTER_COUNT // 8
# A tile's inputs are laid out as [lines, TILE_TOKENS, LINE_WORDS], so that they are one stream.
LINE_WORDS = CACHE_LINE // 4

# A weight format, `fmt`, is FP32, FP16, BF16 or one of these. INT8 stores a weight plus 128.
BF12, INT8 = 3, 4
WEIGHT_BITS = (32, 16, 16, 12, 8)
_BF16_PER_WORD = 2 if simd.HAS_BF16_DOT else 1
WEIGHTS_PER_WORD = (1, 1, _BF16_PER_WORD, _BF16_PER_WORD, 4 if simd.HAS_X86_BYTE_OPS else 1)
STORED_ROW_BYTES = tuple(PANEL_WIDTH * WEIGHTS_PER_WORD[i] * WEIGHT_BITS[i] // 8 for i in range(5))
# A dot instruction leaves registers and time for decoding the next chunk while multiplying.
FUSES_DECODE = (False, False, False, simd.HAS_BF16_DOT, False)
MAX_INT8_INPUT = 127 if simd.HAS_VNNI else 63  # Without VNNI, two products must fit in 16 bits.

# BF12 stores a bf16's low byte, and for its high byte a 4-bit index into a codebook. A group is two
# vectors of low bytes and one of indices. Bytes interleave as one unpack instruction orders them.
GROUP_WEIGHTS = 2 * VECTOR_BYTES
HAS_BYTE_SHUFFLE = simd.HAS_X86_BYTE_OPS or simd.IS_ARM
_INTERLEAVE = [
    start + half + byte + high
    for half in (0, 8)
    for start in range(0, VECTOR_BYTES, 16)
    for byte in range(8)
    for high in (0, VECTOR_BYTES)
]


def _get_x86_name(name: str) -> str:
    return f"x86.avx512.{name}.512" if LANES == 16 else f"x86.avx2.{name}"


def _multiply_add(fmt: int, acc: Value, weights: Value, inputs: Value) -> Value:
    """Return `acc` plus each lane's product of two words. Words of bytes accumulate in int32."""
    if WEIGHTS_PER_WORD[fmt] == 1:
        return weights.fma(inputs, acc)
    if WEIGHTS_PER_WORD[fmt] == 2:
        return acc.add_bf16_dot(weights, inputs)
    if simd.HAS_VNNI:
        return acc.call(f"x86.avx512.vpdpbusd.{32 * LANES}", weights, inputs)
    madd8, madd16 = ("pmaddubs.w", "pmaddw.d") if LANES == 16 else ("pmadd.ub.sw", "pmadd.wd")
    weights, inputs = (words.convert("bitcast", I8, VECTOR_BYTES) for words in (weights, inputs))
    pairs = weights.call(_get_x86_name(madd8), inputs, returns=ir.VectorType(I16, 2 * LANES))
    return acc + pairs.call(_get_x86_name(madd16), pairs.coerce(1), returns=acc.raw.type)


@simd.intrinsic()
def multiply_tile(
    builder: IRBuilder,
    fmt: int,
    token_count: Value,
    inputs: Value,
    weights: Value,
    row_count: Value,
    accumulators: Value,
    next_inputs: Value,
    prefetch_address: Value,
    prefetch_stride: Value,
    next_chunk: Value,
    codebook: Value,
) -> None:
    """accumulators [token_count, PANEL_WIDTH] += a tile of `inputs` @ `row_count` of `weights`.

    Prefetch `prefetch_stride` bytes per row from `prefetch_address` on. Unless `next_chunk` is 0,
    also decode the groups there over the rows of `weights` that have been used.
    """
    element = I32 if WEIGHTS_PER_WORD[fmt] == 4 else F32
    zero, offsets = builder.constant(element, [0] * LANES), (0, VECTOR_BYTES)

    def emit_row(accs: dict[tuple[int, int], Value], row: Value, words: Value) -> None:
        vectors = [builder.load(weights + ROW_BYTES * row + i, LANES, element) for i in offsets]
        for token in range(len(accs) // 2):
            word = builder.load(words + CACHE_LINE * token, 1, element).broadcast(LANES)
            for offset, vector in zip(offsets, vectors, strict=True):
                acc = accs[token, offset]
                builder.set(acc, _multiply_add(fmt, builder.get(acc), vector, word))

    def emit_loop(accs: dict[tuple[int, int], Value], decodes: int) -> None:
        unroll, table = (2, _load_codebook(builder, codebook)) if decodes else (1, codebook)
        line_count = 3 if decodes else ROW_BYTES // CACHE_LINE or 1
        line_stride = prefetch_stride * unroll // line_count
        with builder.loop(0, row_count, unroll) as row:
            for line in range(line_count):
                builder.prefetch(prefetch_address + row * prefetch_stride + line_stride * line)
            words = inputs + 4 * TILE_TOKENS * (row & -LINE_WORDS) + 4 * (row & LINE_WORDS - 1)
            for step in range(unroll):
                if len(accs) >= TILE_TOKENS:  # A tile under half full is its block's only one.
                    builder.prefetch(next_inputs + 4 * TILE_TOKENS * (row + step))
                emit_row(accs, row + step, words + 4 * step)
            if decodes:
                halves = _decode_group(builder, next_chunk + 3 * ROW_BYTES // 4 * row, table)
                for index, half in enumerate(halves):
                    builder.store(weights + ROW_BYTES * (row + index), half)

    for count in builder.switch(token_count, range(1, TILE_TOKENS + 1)):
        accs = {(token, i): builder.variable(zero) for token in range(count) for i in offsets}
        has_next_chunk = (next_chunk < 1).select(0, next_chunk.coerce(1))
        for decodes in builder.switch(has_next_chunk, range(1 + FUSES_DECODE[fmt])):
            emit_loop(accs, decodes)
        for (token, offset), acc in accs.items():
            address = accumulators + (ROW_BYTES * token + offset)
            builder.store(address, builder.load(address, LANES, element) + builder.get(acc))


def _to_words(fmt: int, weights: Value) -> Value:
    if WEIGHTS_PER_WORD[fmt] > 1:
        return weights
    if fmt == INT8:
        return weights.convert("uitofp", F32) - 128.0
    return to_fp32(BF16 if fmt == BF12 else fmt, weights)


def _decode_group(builder: IRBuilder, group: Value, table: Value) -> list[Value]:
    """Return the bf16 weights of the BF12 `group`, in two halves."""
    indices, halves = builder.load(group + 2 * VECTOR_BYTES, VECTOR_BYTES, I8), []
    shuffle_name = "aarch64.neon.tbl1.v16i8" if simd.IS_ARM else _get_x86_name("pshuf.b")
    for half in (0, 1):
        high = table.call(shuffle_name, (indices >> 4 * half) & 15)
        low = builder.load(group + VECTOR_BYTES * half, VECTOR_BYTES, I8)
        halves.append(low.shuffle(high, _INTERLEAVE).convert("bitcast", I16, VECTOR_BYTES))
    return halves


def _load_codebook(builder: IRBuilder, codebook: Value) -> Value:
    table = builder.load(codebook, 16, I8)
    return table.shuffle(table, [byte % 16 for byte in range(VECTOR_BYTES)])


@simd.intrinsic()
def decode_weights(
    builder: IRBuilder,
    fmt: int,
    src: Value,
    group_count: Value,
    codebook: Value,
    dst: Value,
    prefetch_address: Value,
    prefetch_stride: Value,
) -> None:
    """Convert stored weights to words, and prefetch `prefetch_stride` bytes per group."""
    if STORED_ROW_BYTES[fmt] == ROW_BYTES:
        return
    bits, dst_stride = WEIGHT_BITS[fmt], 4 * GROUP_WEIGHTS // WEIGHTS_PER_WORD[fmt]
    table = _load_codebook(builder, codebook) if fmt == BF12 else codebook
    with builder.loop(0, group_count) as group:
        builder.prefetch(prefetch_address + group * prefetch_stride)
        start = src + GROUP_WEIGHTS * bits // 8 * group
        if fmt == BF12:
            halves = _decode_group(builder, start, table)
        else:
            offsets = (0, VECTOR_BYTES * bits // 8)
            halves = [builder.load(start + i, VECTOR_BYTES, ir.IntType(bits)) for i in offsets]
        for index, half in enumerate(halves):
            builder.store(dst + dst_stride * group + dst_stride // 2 * index, _to_words(fmt, half))


@simd.intrinsic()
def patch_outliers(builder: IRBuilder, fmt: int, start: Value, end: Value, dst: Value) -> None:
    """Write the outliers from `start` to `end`, each a uint16 index and a bf16, into `dst`."""
    with builder.loop(start, end, 4) as entry:
        index = builder.load(entry, 1, I16).cast("bitcast", I16).cast("zext", I64)
        weight = _to_words(fmt, builder.load(entry + 2, 1, I16))
        builder.store(dst + 4 // WEIGHTS_PER_WORD[fmt] * index, weight)


@simd.intrinsic(numba.int64)
def compress_group(builder: IRBuilder, src: Value, codebook: Value, dst: Value) -> Value:
    """Write GROUP_WEIGHTS bf16 as a BF12 group. Return nonzero if any of them is an outlier."""
    indices = misses = builder.constant(I8, [0] * VECTOR_BYTES)
    order = sorted(range(2 * VECTOR_BYTES), key=_INTERLEAVE.__getitem__)  # Deinterleaves.
    for half in (0, 1):
        raw = builder.load(src + 2 * VECTOR_BYTES * half, 2 * VECTOR_BYTES, I8)
        low, high = raw.shuffle(raw, order[:VECTOR_BYTES]), raw.shuffle(raw, order[VECTOR_BYTES:])
        match = high.coerce(16)
        for index in range(16):
            match = high.compare("==", builder.load(codebook + index, 1, I8)).select(index, match)
        builder.store(dst + VECTOR_BYTES * half, low)
        indices, misses = indices + ((match & 15) << 4 * half), misses + (match & 16)
    builder.store(dst + 2 * VECTOR_BYTES, indices)
    return misses.reduce(operator.or_).cast("zext", I64)


@simd.intrinsic()
def decompress_group(builder: IRBuilder, src: Value, codebook: Value, dst: Value) -> None:
    """Write a BF12 group as bf16. The caller has to patch its outliers."""
    for index, half in enumerate(_decode_group(builder, src, _load_codebook(builder, codebook))):
        builder.store(dst + 2 * VECTOR_BYTES * index, half)


@simd.intrinsic(numba.int64)
def is_in_codebook(builder: IRBuilder, codebook: Value, high_byte: Value) -> Value:
    matches = builder.load(codebook, 16, I8).compare("==", high_byte.cast("trunc", I8))
    return matches.cast("bitcast", I16).cast("zext", I64)


@simd.intrinsic()
def pack_token(
    builder: IRBuilder, fmt: int, src: Value, words: Value, affine: Value, dst: Value, params: Value
) -> None:
    """Pack a token's inputs into `words` words of its tile at `dst`.

    Write its accumulators' initial value and its quantization scale to `params`. For INT8, each
    input is first scaled and shifted by `affine` [2, in_features].
    """
    count = words * WEIGHTS_PER_WORD[fmt]
    initial, scale = builder.constant(I32, [0]), builder.constant(F32, [1.0])
    if fmt == INT8:
        abs_max = builder.variable(builder.constant(F32, [1e-30] * LINE_WORDS))
        with builder.loop(0, 4 * count, CACHE_LINE) as offset:
            factor = builder.load(affine + offset, LINE_WORDS)
            shift = builder.load(affine + 4 * count + offset, LINE_WORDS)
            x = builder.load(src + offset, LINE_WORDS).fma(factor, shift)
            builder.store(src + offset, x)
            builder.set(abs_max, builder.get(abs_max).maximum(x.call(f"fabs.v{LINE_WORDS}f32")))
    if WEIGHTS_PER_WORD[fmt] < 4:
        with builder.loop(0, 4 * words, CACHE_LINE) as offset:
            builder.store(dst + TILE_TOKENS * offset, builder.load(src + offset, LINE_WORDS))
    else:
        scale = builder.get(abs_max).reduce(Value.maximum) * (1 / MAX_INT8_INPUT)
        inverse_scale = scale.coerce(1.0) / scale
        input_sum = builder.variable(builder.constant(I32, [0] * CACHE_LINE))
        with builder.loop(0, count, CACHE_LINE) as index:
            magic = 1.5 * 2**23  # Adding it rounds, and leaves the integer in the lowest bits.
            rounded = builder.load(src + 4 * index, CACHE_LINE).fma(inverse_scale, magic)
            quantized = rounded.convert("bitcast", I32).convert("trunc", I8)
            builder.store(dst + TILE_TOKENS * index, quantized)
            builder.set(input_sum, builder.get(input_sum) + quantized.convert("sext", I32))
        initial = builder.get(input_sum).reduce(operator.add) * -128  # Cancels the zero point.
    builder.store(params, initial)
    builder.store(params + 4, scale)


@simd.intrinsic()
def init_accumulators(builder: IRBuilder, token_count: Value, params: Value, dst: Value) -> None:
    with builder.loop(0, token_count) as token:
        initial = builder.load(params + 8 * token, 1, I32)
        builder.store(dst + ROW_BYTES * token, initial.broadcast(PANEL_WIDTH))


@simd.intrinsic()
def store_outputs(
    builder: IRBuilder,
    fmt: int,
    dtype: Value,
    token_count: Value,
    accumulators: Value,
    params: Value,
    weight_scales: Value,
    bias: Value,
    output_count: Value,
    dst: Value,
    dst_stride: Value,
) -> None:
    """The epilogue: dequantize, add `bias`, round, and store a panel's first `output_count`."""
    for code in builder.switch(dtype, DTYPE_CODES.values()):
        with builder.loop(0, token_count) as token:
            src_row, dst_row = accumulators + ROW_BYTES * token, dst + dst_stride * token
            values = builder.load(src_row, PANEL_WIDTH)
            if WEIGHTS_PER_WORD[fmt] == 4:
                values = values.convert("bitcast", I32).convert("sitofp", F32)
            if fmt == INT8:
                values *= builder.load(weight_scales, PANEL_WIDTH)
                values *= builder.load(params + 8 * token + 4, 1)
            outputs = from_fp32(code, values + builder.load(bias, PANEL_WIDTH))
            with builder.llvm.if_else((output_count < PANEL_WIDTH).raw) as (partial, full):
                with full:
                    builder.store(dst_row, outputs)
                with partial:
                    builder.store(src_row, outputs)
                    with builder.loop(0, output_count * ITEM_SIZES[code], 2) as offset:
                        builder.store(dst_row + offset, builder.load(src_row + offset, 1, I16))
