"""Self-tests of the fast paths. Each raises unless its path reproduces the reference logits."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from usd.core.draft_tree import ROOT, DraftSource, DraftTree
from usd.core.self_test import NumericalMismatchError
from usd.kv_cache.kv_tensors import KVCacheSpec, KVTensorSpec
from usd.models.signatures import accepts_keyword, get_input_device
from usd.worker.hf_cache_model_runner import HFCacheModelRunner
from usd.worker.packed_forward import PackedForward
from usd.worker.paged_model_runner import PagedModelRunner
from usd.worker.self_tests import reference_logits
from usd.worker.self_tests.reference_logits import PROMPT_LENGTH, ReferenceLogits, score_chain

SIBLING_COUNT, PADDING_LENGTH = 6, 3
OTHER_SEQUENCE_LENGTH = 23  # Enough that a pass fills several tiles of a kernel.


def validate_decoding(model: Any, reference: ReferenceLogits) -> KVCacheSpec | None:
    """Test a prefill and a decode step. Return the spec of the cache, if it can be paged."""
    runner = reference_logits.create_test_runner(model, reference.token_ids)
    logits = [score_chain(runner, reference.token_ids[: PROMPT_LENGTH + step]) for step in (0, 1)]
    reference.assert_close(torch.cat(logits), row_count=2)
    cache = runner.fill_cache(None, {0: reference.token_ids[: PROMPT_LENGTH + 2]}, [0])
    return _infer_cache_spec(cache) if accepts_keyword(model, "position_ids") else None


def validate_chains(model: Any, reference: ReferenceLogits) -> None:
    """Test several tokens in one pass: with the prompt, after a prefill, and after a rollback."""
    runner = reference_logits.create_test_runner(model, reference.token_ids)
    wrong_ids = _get_wrong_ids(reference, reference_logits.DECODE_STEPS)
    reference.assert_close(score_chain(runner, reference.prompt_ids, wrong_ids)[:1], row_count=1)
    prompt_logits = score_chain(runner, reference.prompt_ids)
    prefix_ids = reference.token_ids[: PROMPT_LENGTH + 1]
    score_chain(runner, prefix_ids, wrong_ids)
    draft_logits = score_chain(runner, prefix_ids, reference.token_ids[PROMPT_LENGTH + 1 :])
    reference.assert_close(torch.cat([prompt_logits, draft_logits]))


def validate_rows(model: Any, reference: ReferenceLogits, padded: bool) -> None:
    """Test a prefill and a decode step in a `generate` batch of two rows. For decoder models."""
    padding = PADDING_LENGTH * padded
    token_ids = reference.token_ids[: PROMPT_LENGTH + 1]
    other_ids = _get_wrong_ids(reference, padding + PROMPT_LENGTH + 1)
    prompts = [[0] * padding + token_ids[:-1], other_ids[:-1]]
    mask = torch.ones(2, padding + PROMPT_LENGTH, dtype=torch.long, device=get_input_device(model))
    mask[0, :padding] = 0
    inputs = {"attention_mask": mask} if accepts_keyword(model, "attention_mask") else {}
    if accepts_keyword(model, "position_ids"):
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    runner = HFCacheModelRunner(model, inputs, prompts, [PROMPT_LENGTH, padding + PROMPT_LENGTH])
    steps = ({0: token_ids[:-1], 1: other_ids[:-1]}, {0: token_ids, 1: other_ids})
    logits = [runner.execute_model(sequences, [DraftTree()] * 2)[0] for sequences in steps]
    reference.assert_close(torch.cat(logits), row_count=2)


def validate_trees(forward: PackedForward, reference: ReferenceLogits, offset: int = 8) -> None:
    """Test that a tree's path attends neither to siblings nor to `offset` other tokens."""
    reference.assert_close(_score_tree(forward, reference, offset))


def validate_batch_invariance(forward: PackedForward, reference: ReferenceLogits) -> None:
    """Test that logits are bitwise equal token by token, and in trees at different offsets."""
    # The summation order of torch's matmuls depends on shapes, yet they can pass by coincidence.
    roots = (forward.model.get_decoder(), forward.model.get_output_embeddings())
    layers = (layer for root in roots for layer in root.modules())
    if forward.backend != "cpu" or any(map(_has_unpacked_matrix, layers)):
        raise NumericalMismatchError("some of its products are torch's own")
    expected = score_token_by_token(forward, reference.token_ids)
    for offset in (1, OTHER_SEQUENCE_LENGTH):
        if not torch.equal(_score_tree(forward, reference, offset), expected):
            raise NumericalMismatchError("its logits depend on the shape of a pass")


def _has_unpacked_matrix(module: nn.Module) -> bool:
    weights = module.parameters(recurse=False)
    return not isinstance(module, nn.Embedding) and any(weight.dim() > 1 for weight in weights)


def score_token_by_token(forward: PackedForward, token_ids: list[int]) -> Tensor:
    """Return the logits from the end of the prompt on, with one pass for each of `token_ids`."""
    runner = PagedModelRunner(forward)
    table, prefixes = runner.create_block_table(), accumulate([token] for token in token_ids)
    logits = [runner.execute_model({table: ids}, [DraftTree()])[0].clone() for ids in prefixes]
    return torch.cat(logits[PROMPT_LENGTH - 1 :])


def _score_tree(forward: PackedForward, reference: ReferenceLogits, offset: int) -> Tensor:
    """Return the logits of `reference`, packed after `offset` other tokens and wrong siblings."""
    runner = PagedModelRunner(forward)
    node_ids = (*_get_wrong_ids(reference, SIBLING_COUNT), *reference.token_ids[PROMPT_LENGTH:-1])
    parents = (*[ROOT] * (SIBLING_COUNT + 1), *range(SIBLING_COUNT, len(node_ids) - 1))
    tree = DraftTree(node_ids, parents, (DraftSource.DRAFTER,) * len(node_ids))
    other_table, table = runner.create_block_table(), runner.create_block_table()
    sequences = {other_table: _get_wrong_ids(reference, offset), table: reference.prompt_ids}
    tree_logits = runner.execute_model(sequences, [DraftTree(), tree])[1].clone()
    runner.commit_tokens(table, reference.token_ids)
    next_logits = runner.execute_model({table: reference.token_ids}, [DraftTree()])[0]
    return torch.cat([tree_logits[:1], tree_logits[1 + SIBLING_COUNT :], next_logits])


def _get_wrong_ids(reference: ReferenceLogits, count: int) -> list[int]:
    """Return `count` ids that differ from the token after the prompt."""
    first_id = reference.token_ids[PROMPT_LENGTH] + 1
    return [(first_id + index) % reference.logits.shape[-1] for index in range(count)]


def _infer_cache_spec(cache: Any) -> KVCacheSpec | None:
    if type(cache) is not DynamicCache:
        return None
    specs: list[KVTensorSpec] = []
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or layer.keys is None:
            return None
        specs += [KVTensorSpec.from_tensor(layer.keys), KVTensorSpec.from_tensor(layer.values)]
    windows = tuple(layer.sliding_window if layer.is_sliding else None for layer in cache.layers)
    return KVCacheSpec(tuple(specs), windows) if specs else None
