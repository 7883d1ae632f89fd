"""Each executor must generate the tokens of `model.generate`."""

from unittest.mock import patch

import pytest
import torch

import usd
from tests.model_factories import make_batch, make_perturbed_copy, make_tiny_model
from usd.engine.executors import PagedExecutor, StaticBatchExecutor, SynchronizedBatchExecutor


@pytest.mark.parametrize(
    ("family", "output_scores", "executor_class"),
    [
        ("llama", False, PagedExecutor),
        ("bloom", False, StaticBatchExecutor),
        ("llama", True, SynchronizedBatchExecutor),
        ("bloom", True, SynchronizedBatchExecutor),
    ],
)
def test_an_executor_matches_generate(family, output_scores, executor_class):
    model = make_tiny_model(family)
    options = make_batch([3, 4, 5, 6], [7, 8]) | {"max_new_tokens": 16}
    options |= {"output_scores": output_scores, "return_dict_in_generate": output_scores}
    expected = model.generate(**options)
    with patch.object(
        executor_class, "execute_model", autospec=True, side_effect=executor_class.execute_model
    ) as execute_model:
        actual = usd.generate(model, assistant_model=make_perturbed_copy(model), **options)
    if output_scores:
        actual, expected = actual.sequences, expected.sequences
    assert torch.equal(actual, expected)
    assert any(len(tree) for call in execute_model.mock_calls for tree in call.args[1].values())
