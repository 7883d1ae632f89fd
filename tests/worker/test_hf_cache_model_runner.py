import pytest
import torch

import usd
from tests.model_factories import make_batch, make_tiny_model
from usd.core.draft_tree import DraftTree
from usd.worker.hf_cache_model_runner import CHUNK_SIZE, HFCacheModelRunner


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text", "mistral"])
@torch.no_grad()
def test_prefill_in_two_passes_keeps_positions(family):
    model, prompt = make_tiny_model(family), [3 + index * 7 % 59 for index in range(40)]
    inputs = make_batch(prompt)
    input_ids = inputs.pop("input_ids")
    inputs["position_ids"] = inputs["attention_mask"].cumsum(1) - 1
    runner = HFCacheModelRunner(model, inputs, [prompt], [len(prompt)])
    logits = runner.execute_model({0: prompt}, [DraftTree.from_chain([5])])
    torch.testing.assert_close(logits[:, 0], model(input_ids).logits[:, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["lfm2", "bloom"])
def test_long_prompt_after_a_cached_prefix_is_prefilled_in_chunks(family, monkeypatch):
    model, token_counts, run_forward = make_tiny_model(family), [], HFCacheModelRunner._run_forward

    def count_tokens(runner, rows, logits_to_keep):
        token_counts.append(len(rows[0]) - len(runner._cached_ids[0]))
        return run_forward(runner, rows, logits_to_keep)

    prompt = [3 + index * 7 % 59 for index in range(3 * CHUNK_SIZE)]
    usd.generate(model, **make_batch(prompt[:100]), max_new_tokens=2)
    monkeypatch.setattr(HFCacheModelRunner, "_run_forward", count_tokens)
    inputs = make_batch(prompt) | {"max_new_tokens": 6}
    assert torch.equal(usd.generate(model, **inputs, method="plain"), model.generate(**inputs))
    assert max(token_counts) == CHUNK_SIZE
    assert sum(token_counts) < len(prompt) - 50


def test_logits_of_another_shape_are_an_error():
    model = make_tiny_model()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits[:, -1:])
    with pytest.raises(RuntimeError, match="1 rows of 3 tokens"):
        HFCacheModelRunner(model, {}).execute_model({0: [5, 6]}, [DraftTree.from_chain([7, 8])])
