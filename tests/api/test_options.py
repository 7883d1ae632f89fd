"""Option validation, log-probabilities, count penalties, JSON schemas and timeouts."""

import json
from collections import Counter
from fractions import Fraction
from types import MappingProxyType

import numpy as np
import pytest
import torch

import usd
from tests.model_factories import (
    GPT2,
    SMOL,
    load_real_model,
    load_tokenizer,
    make_batch,
    make_perturbed_copy,
    make_tiny_model_for,
)
from usd.api.options import check_options
from usd.core.draft_tree import DraftSource

SCHEMA = {
    "type": "object",
    "properties": {
        "favourite_colour": {"enum": ["red", "green", "blé"]},
        "is_primary": {"type": "boolean"},
        "shade": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["favourite_colour", "is_primary", "shade"],
    "additionalProperties": False,
}


def make_pair(name):
    model = make_tiny_model_for(load_tokenizer(name))
    return usd.Pair(model, load_tokenizer(name), make_perturbed_copy(model, 0.02))


@pytest.fixture(scope="module")
def pair():
    return make_pair(SMOL)


@torch.no_grad()
def compute_logits(pair, prompt, ids):
    return pair.model(**make_batch(prompt + ids)).logits[0, len(prompt) - 1 : -1].cpu()


def test_logprobs_equal_the_targets(pair):
    options = {"temperature": 0.3, "seed": 1, "max_new_tokens": 20, "repetition_penalty": 1.2}
    completion = pair.complete([5, 6], logprobs=3, **options)
    assert completion.stats.accepted and pair.complete([5, 6], **options).logprobs is None
    expected = compute_logits(pair, [5, 6], completion.token_ids).log_softmax(-1)
    for token, actual, row in zip(completion.token_ids, completion.logprobs, expected, strict=True):
        assert (actual.token_id, actual.logprob) == (
            token,
            pytest.approx(float(row[token]), abs=1e-3),
        )
        assert [token_id for token_id, _ in actual.top] == row.topk(3).indices.tolist()
        assert [logprob for _, logprob in actual.top] == pytest.approx(
            row.topk(3).values.tolist(), abs=1e-3
        )


@pytest.mark.parametrize(("presence", "frequency"), [(-3.0, 0.0), (0.0, -2.0), (-4.0, 1.5)])
def test_the_penalties_count_new_tokens(pair, presence, frequency):
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "max_new_tokens": 24}
    completion, counts = pair.complete([5, 6], **options), Counter()
    for token, row in zip(
        completion.token_ids, compute_logits(pair, [5, 6], completion.token_ids), strict=True
    ):
        for seen_id, count in counts.items():
            row[seen_id] -= presence + frequency * count
        assert token == row.argmax()
        counts[token] += 1
    assert completion.stats.accepted and len(counts) < 24


@pytest.mark.parametrize(
    "name", [SMOL, pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("method", ["text", "intersection"])
def test_output_matches_the_json_schema(name, method):
    schema = (
        SCHEMA if name == SMOL else {"type": "array", "items": {"type": "boolean"}, "maxItems": 3}
    )
    options = {"json_schema": schema, "temperature": 1, "seed": 3, "method": method}
    for completion in make_pair(name).complete_many(["a", "b c"], **options):
        value = json.loads(completion.text)
        assert completion.finish_reason == "eos"
        if name == SMOL:
            assert list(value) == SCHEMA["required"] and 0 <= value["shade"] <= 99
        else:
            assert {type(item) for item in value} <= {bool}


@pytest.mark.slow
def test_forced_tokens_are_always_accepted_and_forbidden_ones_never_drafted(steps):
    tokenizer = load_tokenizer(SMOL)
    pair = usd.Pair(load_real_model(SMOL), tokenizer, load_real_model(GPT2), load_tokenizer(GPT2))
    plain = pair.complete("A colour:", json_schema=SCHEMA, method="plain")
    steps.clear()
    completion = pair.complete("A colour:", json_schema=SCHEMA)
    assert completion.token_ids == plain.token_ids and completion.stats.tokens_per_pass > 3
    output_ids = []
    for step in steps:
        forced_nodes = [
            node for node, source in enumerate(step.tree.sources) if DraftSource.GRAMMAR in source
        ]
        assert set(forced_nodes) <= set(step.accepted)
        for path in step.tree.paths:
            _, request = pair.create_input_processor([[5]], json_schema=SCHEMA).create_request(0)
            assert request.sampling.grammar.allows_path(
                [5], output_ids + [step.tree.tokens[n] for n in path]
            )
        output_ids += step.tokens
    assert sum(DraftSource.GRAMMAR in source for step in steps for source in step.sources) > 10


def test_usd_options_do_not_synchronize_a_batch(pair, steps):
    schema = {"type": "array", "items": {"type": "string"}, "minItems": 9}
    options = {"json_schema": schema, "logprobs": 1, "presence_penalty": 0.5, "max_new_tokens": 24}
    completion = pair.complete_many(["a", "b", "c"], **options)
    assert len({tuple(len(s.tokens) for s in steps if s.row == row) for row in range(3)}) == 3
    assert completion[1].token_ids == pair.complete("b", method="plain", **options).token_ids


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"json_schema": {"type": "thing"}}, ValueError, "json_schema can't be enforced"),
        ({"json_schema": "{}"}, TypeError, "json_schema must be a valid dictionary, not '{}'"),
        ({"logprobs": True}, ValueError, "logprobs"),
        ({"logprobs": -1}, ValueError, "logprobs"),
        ({"presence_penalty": float("nan")}, ValueError, "presence_penalty"),
    ],
)
def test_invalid_options_raise_on_submit(pair, options, error, message):
    with pytest.raises(error, match=message):
        pair.submit("Hi", **options)


@pytest.mark.parametrize(
    ("name", "valid_values", "invalid_values", "error"),
    [
        ("top_k", [0, np.int64(5), np.uint8(5), 10**30], [-1, 2.0, True, "5"], ValueError),
        ("logprobs", [0, 1000, None], [1001, np.True_, torch.tensor(1)], ValueError),
        ("top_p", [1, np.float32(0.5), Fraction(1, 2)], [0, "0.5", 10**400], ValueError),
        ("temperature", [0, np.int32(2), np.float16(1)], [-1, np.inf, np.nan, b"1"], ValueError),
        ("tools", [[], ({},)], [{}, {1}, "a", iter([])], TypeError),
        ("json_schema", [{}, MappingProxyType({"a": 1})], [[], [("a", 1)], True], TypeError),
        ("skip_special_tokens", [True, False], [1, "true", np.True_], TypeError),
        ("cache_salt", ["", "a\ud800", np.str_("a")], [b"a", 1], TypeError),
    ],
)
def test_option_values_are_validated_without_coercion(name, valid_values, invalid_values, error):
    for value in valid_values:
        check_options({name: value})
    for value in invalid_values:
        with pytest.raises(error, match=f"^{name} must be ") as raised:
            check_options({name: value})
        assert str(raised.value).endswith(f", not {value!r}.")


def test_a_timeout_has_its_own_finish_reason(pair):
    completion = pair.complete("Hi", max_time=0.0)
    assert (completion.finish_reason, completion.stats.tokens) == ("timeout", 1)
