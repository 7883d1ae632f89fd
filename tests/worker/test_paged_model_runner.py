"""The paged runner against uncached forward passes over whole sequences."""

import math
import random

import pytest
import torch

from tests.model_factories import DEVICE, VOCAB_SIZE, make_tiny_model
from tests.worker.workers import get_packed_forward
from usd.core.draft_tree import ROOT, DraftSource, DraftTree
from usd.kv_cache.prefix_cache import SLOT_ALIGNMENT
from usd.kv_cache.sequences import count_common_prefix
from usd.worker import packed_forward
from usd.worker.packed_forward import PackedForward
from usd.worker.paged_model_runner import PagedModelRunner

BACKENDS = ["cpu" if DEVICE == "cpu" else "triton", "gather", "dense_mask"]


def make_runner(model, backend, **options):
    """Return a runner without a self-test, which would replace an incorrect `backend`."""
    spec = get_packed_forward(model).kv_cache_spec
    return PagedModelRunner(PackedForward(model, spec, backend), **options)


def record_token_counts(runner):
    """Return a list that receives the token count of each later forward pass."""
    sizes, embedding = [], runner._forward.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    return sizes


def make_random_sequences(runner, rng, lengths):
    return {
        runner.create_block_table(): rng.choices(range(VOCAB_SIZE), k=length) for length in lengths
    }


def make_random_tree(rng, size):
    parents = tuple(rng.randrange(ROOT, node) for node in range(size))
    return DraftTree(
        tuple(rng.sample(range(VOCAB_SIZE), size)), parents, (DraftSource.DRAFTER,) * size
    )


@torch.no_grad()
def assert_logits(model, logits, token_ids):
    expected = model(torch.tensor([token_ids], device=DEVICE)).logits[0, -1]
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=1e-3)


def assert_step(model, runner, sequences, trees):
    """Check the logits of one engine step, and return each tree's paths as token ids."""
    logits, paths = runner.execute_model(sequences, trees), []
    for rows, token_ids, tree in zip(logits, sequences.values(), trees, strict=True):
        paths.append([[tree.tokens[node] for node in path] for path in [[], *tree.paths]])
        for row, path in zip(rows, paths[-1], strict=True):
            assert_logits(model, row, token_ids + path)
    return paths


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_random_commits_rollbacks_and_removals(family, backend):
    model, rng = make_tiny_model(family), random.Random(0)
    runner = make_runner(model, backend)
    sequences = make_random_sequences(runner, rng, [3, 250, 1, 600])
    for step in range(9):
        trees = [make_random_tree(rng, rng.randrange(7)) for _ in sequences]
        paths = assert_step(model, runner, sequences, trees)
        for (table, token_ids), tree_paths in zip(sequences.items(), paths, strict=True):
            token_ids += rng.choice(tree_paths) + rng.choices(range(VOCAB_SIZE), k=rng.randrange(3))
            runner.commit_tokens(table, token_ids)
            if rng.random() < 0.25:
                del token_ids[max(1, len(token_ids) - 3) :]
        if step in (3, 6):
            remaining = list(sequences)[1:]
            sequences = {table: sequences[table] for table in [remaining[-1], *remaining[:-1]]}


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_soft_caps_are_applied(backend):
    model, rng = make_tiny_model("gemma2", attn_logit_softcapping=0.5), random.Random(0)
    runner = make_runner(model, backend)
    sequences = make_random_sequences(runner, rng, [2, 30])
    assert_step(model, runner, sequences, [make_random_tree(rng, 9) for _ in sequences])


def test_kernels_reject_soft_caps():
    runner = make_runner(make_tiny_model("gemma2", attn_logit_softcapping=0.5), BACKENDS[0])
    with pytest.raises(ValueError, match="more than the kernel can"):
        runner.execute_model({runner.create_block_table(): [1, 2]}, [DraftTree()])


@pytest.mark.parametrize("backend", BACKENDS)
def test_shared_prefix_is_computed_once_within_a_pass(backend):
    model, rng = make_tiny_model("gemma3_text"), random.Random(0)
    runner, prefix = make_runner(model, backend), rng.choices(range(VOCAB_SIZE), k=30)
    prompts = [[*prefix, 1, 2], [*prefix, 3], [*prefix, 1, 2], prefix[:20]]
    sequences, token_counts = (
        {runner.create_block_table(): token_ids for token_ids in prompts},
        record_token_counts(runner),
    )
    assert_step(model, runner, sequences, [make_random_tree(rng, 3) for _ in sequences])
    assert [table.computed_token_count for table in sequences] == [32, 1, 1, 1]
    assert token_counts[0] == 35 + 4 * 3


def test_sequences_too_long_for_one_dense_mask_take_several_passes(monkeypatch):
    monkeypatch.setattr(packed_forward, "MAX_DENSE_MASK_LENGTH", 50)
    model, rng = make_tiny_model("gemma3_text"), random.Random(0)
    runner = make_runner(model, "dense_mask")
    sequences = make_random_sequences(runner, rng, [10, 20, 70, 5])
    # Its prefix is computed in another pass.
    sequences[runner.create_block_table()] = [*list(sequences.values())[1], 7]
    trees, token_counts = [make_random_tree(rng, 4) for _ in sequences], record_token_counts(runner)
    logits = runner.execute_model(sequences, trees)
    assert token_counts == [14 + 24, 74, 9 + 5]
    for rows, token_ids, tree in zip(logits, sequences.values(), trees, strict=True):
        assert_logits(model, rows[0], token_ids)
        assert_logits(model, rows[-1], token_ids + [tree.tokens[node] for node in tree.paths[-1]])


@pytest.mark.parametrize("lengths", [[20] * 32, [*[100] * 14, 220, 900]])
def test_prompts_are_prefilled_together_without_padding(lengths):
    model, rng = make_tiny_model(), random.Random(0)
    runner = make_runner(model, BACKENDS[0], prefix_caching=False)
    sequences, token_counts = (
        make_random_sequences(runner, rng, lengths),
        record_token_counts(runner),
    )
    assert_step(model, runner, sequences, [DraftTree()] * len(sequences))
    assert len(token_counts) < len(sequences) and sum(token_counts) == sum(lengths)


@pytest.mark.parametrize("backend", BACKENDS)
def test_trees_expand_level_by_level(backend):
    model = make_tiny_model("mistral")
    runner = make_runner(model, backend)
    sequences = {runner.create_block_table(): token_ids for token_ids in ([4, 5, 6, 7, 8], [9])}
    levels = [([10, 11], [0, ROOT]), ([12, 13, 14], [1, 2, 1]), ([15], [5]), ([16], [6])]
    paths = {ROOT: [], 0: [3]}
    runner.execute_model(sequences, [DraftTree.from_chain([3])] * 2)
    for tokens, parents in levels:
        node_ids = torch.tensor([tokens] * 2, device=DEVICE)
        logits = runner.expand_trees(node_ids, torch.tensor([parents] * 2, device=DEVICE))
        for column, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
            path = paths[len(paths) - 1] = [*paths[parent], token]
            for row, token_ids in enumerate(sequences.values()):
                assert_logits(model, logits[row, column], token_ids + path)


@pytest.mark.parametrize("length", [0, 1, 2, 50, 99, 100])
def test_count_common_prefix(length):
    token_ids = list(range(100))
    assert (
        count_common_prefix(token_ids, [*token_ids[:length], -1, *token_ids[length + 1 :]])
        == length
    )
    assert count_common_prefix(token_ids[:length], token_ids) == length


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_kv_cache_overallocates_by_at_most_a_quarter_and_keeps_its_contents(backend):
    model, rng, sizes = make_tiny_model(), random.Random(0), []
    runner = make_runner(model, backend)
    [(table, token_ids)] = make_random_sequences(runner, rng, [1400]).items()
    for length in (1000, 1001, 1400):
        assert_step(model, runner, {table: token_ids[:length]}, [DraftTree()])
        max_size = SLOT_ALIGNMENT * math.ceil(1.25 * length / SLOT_ALIGNMENT)
        assert length <= runner.kv_cache.size <= max_size
        sizes.append(runner.kv_cache.size)
    assert sizes[0] == sizes[1] < sizes[2] and table.computed_token_count == 1400
