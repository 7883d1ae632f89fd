"""The traversal of each request's draft tree, as one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from usd.kernels.triton.launch import Value, launch

MAX_NODES = 256


def verify_trees(sampled_ids: Tensor, edges: Tensor, step_count: int) -> Tensor:
    """Return the same paths as `traverse_trees` in `usd/sampling/dispatch.py`."""
    batch_size, node_count = len(sampled_ids), sampled_ids.shape[1] - 1
    if edges.shape != (batch_size, 2, node_count) or node_count > MAX_NODES:
        raise ValueError(f"edges must be {[batch_size, 2, node_count]}, {MAX_NODES} nodes at most")
    if not sampled_ids.dtype == edges.dtype == torch.int64:
        raise ValueError("sampled_ids and edges must be int64")
    paths = sampled_ids.new_empty((batch_size, step_count))
    tensors = (sampled_ids, edges, paths)
    launch(verify_kernel, (batch_size,), *tensors, node_count, step_count, BLOCK=MAX_NODES)
    return paths


@triton.jit(do_not_specialize=["size", "step_count"])
def verify_kernel(
    sampled_ptr: Value,
    edges_ptr: Value,
    paths_ptr: Value,
    size: Value,
    step_count: Value,
    BLOCK: tl.constexpr,
) -> None:
    """One program per tree, whose `size` nodes fit in one block. The root's index is -1."""
    row, nodes = tl.program_id(0), tl.arange(0, BLOCK)
    tokens = tl.load(edges_ptr + 2 * row * size + nodes, nodes < size, 0)
    parents = tl.load(edges_ptr + (2 * row + 1) * size + nodes, nodes < size, 0)
    node, is_in_tree = tl.full((), -1, tl.int32), tl.full((), True, tl.int1)
    for step in range(step_count):
        token = tl.where(is_in_tree, tl.load(sampled_ptr + row * (1 + size) + 1 + node), -1)
        tl.store(paths_ptr + row * step_count + step, token)
        node = tl.max(tl.where((nodes < size) & (parents == node) & (tokens == token), nodes, -1))
        is_in_tree = node >= 0
