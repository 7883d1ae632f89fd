"""Verification on the device: sample at all nodes, traverse the trees, and copy only the paths."""

from collections.abc import Sequence

import torch
from torch import Tensor

from usd.core.draft_tree import ROOT
from usd.core.platform import copy_to_device
from usd.core.process_group import ProcessGroup
from usd.core.request import Request
from usd.sampling import dispatch
from usd.sampling.logits_processors import build_penalty_mask
from usd.sampling.verifiers import SamplePosition, TargetLogits, Verifier, get_verifier

NO_PARENT = ROOT - 1  # The parent of padding nodes, which makes them unreachable.


def verify_batch(
    batch: Sequence[TargetLogits], process_group: ProcessGroup
) -> dict[Request, list[int]]:
    """Return the target's tokens along the tree of each request without logits processors."""
    groups: dict[Verifier, list[TargetLogits]] = {}
    for row in batch:
        if not row.request.sampling.processors:
            groups.setdefault(get_verifier(row.request, process_group), []).append(row)
    if not groups:
        return {}
    rows = [row for group in groups.values() for row in group]
    tokens = torch.cat([_select_at_nodes(group, verifier) for verifier, group in groups.items()])
    paths = _find_paths(rows, tokens).tolist()  # The only host sync.
    return {row.request: path for row, path in zip(rows, paths, strict=True)}


def _select_at_nodes(group: Sequence[TargetLogits], verifier: Verifier) -> Tensor:
    """Return the target's token after each root and node, concatenated over `group`."""
    logits = torch.cat([row.logits for row in group])
    positions: list[SamplePosition] = []
    request_indices, path_entries = [], []
    for index, row in enumerate(group):
        for path in [[], *row.tree.paths]:
            request_indices.append(index)
            path_entries += [(len(positions), row.tree.tokens[node]) for node in path]
            length, transform = len(row.request.token_ids), row.request.sampling.transform
            positions.append(SamplePosition(row, len(path), length + len(path), transform))
    penalty_mask = build_penalty_mask([row.request for row in group], logits)
    if penalty_mask is not None:
        penalty_mask = penalty_mask[copy_to_device(request_indices, logits.device)]
        rows, columns = copy_to_device(path_entries, logits.device, torch.long).view(-1, 2).T
        penalty_mask[rows, columns] = penalty_mask.new_ones(())
    return verifier.select_tokens(positions, logits, penalty_mask)


def _find_paths(rows: Sequence[TargetLogits], tokens: Tensor) -> Tensor:
    """Return each request's `tokens` along its accepted path, padded with `INVALID_TOKEN`."""
    max_size, root_index, indices, edges = max(len(row.tree) for row in rows), 0, [], []
    if not max_size:
        return tokens[:, None]
    for _, tree, *_ in rows:
        padding = max_size - len(tree)
        edges.append([tree.tokens + (0,) * padding, tree.parents + (NO_PARENT,) * padding])
        indices.append([root_index + min(node, len(tree)) for node in range(1 + max_size)])
        root_index += 1 + len(tree)
    selected = tokens[copy_to_device(indices, tokens.device)]
    max_length = 1 + max(row.tree.depth for row in rows)
    return dispatch.traverse_trees(selected, copy_to_device(edges, tokens.device), max_length)
