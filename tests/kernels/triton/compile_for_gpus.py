"""Compiles each Triton kernel for a compute capability. Prints its code and shared memory sizes."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from usd.kernels.triton import attention, launch, sampler, tree_verification
from usd.worker.paged_model_runner import METADATA_WIDTH

TYPE_NAMES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
}


def compile_kernel(kernel, grid, *args, num_warps=4, num_stages=3, **constants):
    """Replaces `launch`, so that the wrappers choose the arguments."""
    types = [
        f"*{TYPE_NAMES.get(arg.dtype, 'u8')}"
        if torch.is_tensor(arg)
        else {int: "i32", float: "fp32"}[type(arg)]
        for arg in args
    ]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {
        (index,): [["tt.divisibility", 16]] for index, name in enumerate(types) if "*" in name
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    options = {"num_warps": num_warps, "num_stages": num_stages}
    compiled = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), options)
    print(json.dumps([kernel.__name__, len(compiled.asm["cubin"]), compiled.metadata.shared]))


for module in (attention, sampler, tree_verification):
    module.launch = compile_kernel
metadata = torch.zeros((2, METADATA_WIDTH), dtype=torch.long)
compile_kernel(launch._count_kernel, (1,), metadata)
tree_verification.verify_trees(metadata[:, :3], metadata.new_zeros((2, 2, 2)), 2)
logits = torch.zeros((2, 131072), dtype=torch.bfloat16)
sampler.sample(logits, logits > 0, metadata[:, :2], torch.zeros(2, 6))
# Llama 3's heads, Qwen2.5-0.5B's, Gemma 3's and GPT-2's.
for head_count, kv_head_count, head_dim, dtype in (
    (32, 8, 128, torch.bfloat16),
    (14, 2, 64, torch.float16),
    (8, 4, 256, torch.bfloat16),
    (12, 12, 64, torch.float32),
):
    buffers = [torch.zeros((1, kv_head_count, 2, head_dim), dtype=dtype)] * 2
    location = (metadata, metadata[0], 0)
    attention.write_kv([buffer[0] for buffer in buffers], buffers, *location)
    attention.attend(
        torch.zeros((head_count, 2, head_dim), dtype=dtype), buffers, *location, 0.1, None
    )
