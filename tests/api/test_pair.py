import argparse
import copy
import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import usd
from tests.model_factories import (
    GPT2,
    SMOL,
    encode_batch,
    load_tokenizer,
    make_byte_tokenizer,
    make_perturbed_copy,
    make_tiny_model,
    make_tiny_model_for,
    make_tiny_pair,
)
from usd.spec_decode.draft_model.context import DraftContext
from usd.worker.packed_forward import PackedForward

SHORT = {"max_new_tokens": 10, "num_assistant_tokens": 3}
CHAT = [{"role": "user", "content": "Hello there"}]


@pytest.fixture(scope="module")
def pair():
    return make_tiny_pair()


@pytest.fixture
def input_counts(monkeypatch):
    """The model's vocabulary size and the input token count of every forward pass."""
    counts, forward = [], PackedForward.__call__

    def count_inputs(self, kv_cache, batch):
        counts.append((self.model.config.vocab_size, len(batch.input_ids)))
        return forward(self, kv_cache, batch)

    monkeypatch.setattr(PackedForward, "__call__", count_inputs)
    return counts


def force_text(pair, text):
    """Return options that force the target of `pair` to generate `text`."""
    ids = [*pair.tokenizer(text).input_ids, pair.tokenizer.eos_token_id]
    remaining_ids = iter(ids)
    return {"prefix_allowed_tokens_fn": lambda *_: [next(remaining_ids)], "eos_token_id": ids[-1]}


def test_a_completion_has_text_and_a_finish_reason(pair):
    completion = pair.complete("Hi", **force_text(pair, " there, you"))
    assert (completion.text, completion.finish_reason) == (" there, you", "eos")
    assert completion.token_ids[-1] == pair.tokenizer.eos_token_id
    completion = pair.complete("Hi", stop_strings=[","], **force_text(pair, " there, you"))
    assert (completion.text, completion.finish_reason) == (" there,", "stop")
    completion = pair.complete("Hi", **SHORT)
    assert (completion.finish_reason, completion.stats.tokens) == ("length", 10)
    assert completion.stats.tokens_per_pass == 10 / completion.stats.passes


def test_a_stream_never_yields_a_partial_character(pair):
    text = " 😀🎉 龘 é"
    assert "\ufffd" in pair.tokenizer.decode(pair.tokenizer(text).input_ids[0])
    pieces = list(pair.stream("Hi", **force_text(pair, text)))
    assert len(pieces) > 2 and "".join(pieces) == text


@pytest.mark.parametrize("entry_point", ["pair", "generate"])
def test_each_model_renders_a_chat_with_its_own_template(pair, entry_point, monkeypatch):
    draft_tokenizer = copy.deepcopy(pair.draft_tokenizer)
    draft_tokenizer.chat_template = "Q: {{ messages[-1].content }}\nA:"
    recorded, advance = [], DraftContext.advance_window
    monkeypatch.setattr(
        DraftContext, "advance_window", lambda *a: recorded.append(advance(*a)) or recorded[-1]
    )
    prompt = pair.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    inputs = encode_batch(pair.tokenizer, prompt)
    if entry_point == "pair":
        new_pair = usd.Pair(pair.model, pair.tokenizer, pair.draft_model, draft_tokenizer)
        ids = new_pair.complete(CHAT, **SHORT).token_ids
    else:
        draft_options = {
            "assistant_model": pair.draft_model,
            "assistant_tokenizer": draft_tokenizer,
            **SHORT,
        }
        actual = usd.generate(pair.model, **inputs, tokenizer=pair.tokenizer, **draft_options)
        ids = actual[0, -10:].tolist()
    assert ids == pair.model.generate(**inputs, max_new_tokens=10)[0, -10:].tolist()
    start = pair.tokenizer.decode(ids)[:5]
    assert draft_tokenizer.decode(recorded[-1][1]).startswith("Q: Hello there\nA:" + start)


@pytest.mark.parametrize("batch_size", [2, 32])
def test_each_row_of_a_batch_equals_its_unbatched_run(pair, batch_size):
    prompts = ["A", CHAT, "word " * 700, "Some more text here", ""]
    options = {"temperature": 0.9, "repetition_penalty": 0.2, "no_repeat_ngram_size": 2, **SHORT}
    batched = pair.complete_many(prompts, seed=range(5), batch_size=batch_size, **options)
    unbatched = [pair.complete(prompt, seed=seed, **options) for seed, prompt in enumerate(prompts)]
    assert [completion.token_ids for completion in batched] == [
        completion.token_ids for completion in unbatched
    ]
    assert pair.complete_many([]) == []


def test_omitted_options_default_to_the_generation_config():
    pair = make_tiny_pair()
    greedy = pair.complete("Hi", max_new_tokens=6).token_ids
    pair.model.generation_config.update(do_sample=True, temperature=2.0, max_new_tokens=6)
    assert pair.complete("Hi", seed=1).token_ids not in (
        greedy,
        pair.complete("Hi", seed=2).token_ids,
    )
    assert pair.complete("Hi", temperature=0).token_ids == greedy


def make_processor_options():
    return {"logits_processor": [lambda ids, scores: scores]}


@pytest.mark.parametrize("options", [dict, make_processor_options])
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_configured_max_length_counts_no_padding(family, options):
    pair = make_tiny_pair(family=family)
    pair.model.generation_config.max_length = 9
    completions = pair.complete_many(["a", "a b c d"], **options())
    assert [completion.stats.tokens for completion in completions] == [8, 5]


@pytest.mark.parametrize("options", [dict, make_processor_options])
@pytest.mark.parametrize(
    ("family", "limit"),
    [
        ("gpt2", {"n_positions": 32}),
        ("gpt_neo", {"max_position_embeddings": 32}),
        ("mpt", {"max_seq_len": 32}),
        ("phi3", {}),
    ],
)
def test_a_row_near_the_context_limit_does_not_affect_other_rows(family, limit, options):
    pair = make_tiny_pair(family=family, **limit)
    prompts, all_options = ["a b", "word " * 27, "a b c"], SHORT | options()
    unbatched = [pair.complete(prompt, **all_options).token_ids for prompt in prompts]
    assert [
        completion.token_ids for completion in pair.complete_many(prompts, **all_options)
    ] == unbatched
    assert [len(ids) for ids in unbatched] == [10, 5 if limit else 10, 10]


def test_prefix_allowed_tokens_fn_receives_the_prompt_index(pair):
    options = {"prefix_allowed_tokens_fn": lambda row, _: [100 + row], "max_new_tokens": 2}
    completions = pair.complete_many(["a b c", "a", "a b"], batch_size=2, **options)
    assert [completion.token_ids for completion in completions] == [
        [100, 100],
        [101, 101],
        [102, 102],
    ]


def test_the_next_turn_prefills_only_its_new_tokens(pair, input_counts):
    first = "The quick brown fox jumps over the lazy dog. " * 30
    pair.complete(first, **SHORT)
    assert all(sum(n for v, n in input_counts if v == size) > 300 for size in (49152, 50257))
    input_counts.clear()
    actual = pair.complete(first + "And then?", **SHORT)
    assert max(count for _, count in input_counts) < 70
    pair.clear_cache()
    assert pair.complete(first + "And then?", **SHORT).token_ids == actual.token_ids


def test_clearing_the_cache_frees_it():
    model = make_tiny_model_for(load_tokenizer(SMOL))
    pair = usd.Pair(model, load_tokenizer(SMOL))
    pair.complete("Hi", **SHORT)
    kv_cache = weakref.ref(pair.get_workers()[0].runners.get_paged_runner(None).kv_cache)
    assert kv_cache().size
    pair.clear_cache()
    assert kv_cache() is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_program_is_deterministic_in_low_precision(dtype, input_counts):
    def run_program():
        model = make_tiny_model_for(load_tokenizer(SMOL)).to(dtype)
        pair = usd.Pair(model, load_tokenizer(SMOL), make_perturbed_copy(model), cache_tokens=80)
        pair.prepare()
        input_counts.clear()
        options = {"temperature": 1, "seed": 1, "max_new_tokens": 30}
        handles = [pair.submit("Once upon a time" * n, **options) for n in (1, 3, 1)]
        return [handle.result().text for handle in handles], list(input_counts)

    assert run_program() == run_program()


def test_threads_and_open_streams_share_a_pair(pair):
    prompts = [f"Prompt number {index}" for index in range(4)]
    expected = [pair.complete(prompt, **SHORT).text for prompt in prompts]
    open_stream = pair.stream(prompts[0], **SHORT)
    start = next(open_stream)
    barrier = threading.Barrier(4)

    def complete(prompt):
        barrier.wait()
        return pair.complete(prompt, **SHORT).text

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(complete, prompts)) == expected
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    assert start + "".join(open_stream) == expected[0]
    abandoned = pair.stream(prompts[1], **SHORT)
    next(abandoned)
    del abandoned
    assert pair.complete(prompts[1], **SHORT).text == expected[1]


@pytest.mark.parametrize("passes", [1, 2, 5])
def test_an_interrupt_inside_a_pass_leaves_the_pair_usable(pair, passes, monkeypatch):
    expected = pair.complete("Hello", **SHORT).text
    forward, remaining_passes = PackedForward.__call__, [passes]

    def interrupt_forward(*args, **kwargs):
        logits = forward(*args, **kwargs)
        remaining_passes[0] -= 1
        if remaining_passes[0] == 0:
            raise KeyboardInterrupt
        return logits

    monkeypatch.setattr(PackedForward, "__call__", interrupt_forward)
    with pytest.raises(KeyboardInterrupt):
        pair.complete("Other words", **SHORT)
    assert pair.complete("Hello", **SHORT).text == expected


def test_calls_do_not_leak_objects(monkeypatch):
    # The graph cache is then full from the start.
    monkeypatch.setattr("usd.worker.graphs.cpu_graph_runner.MAX_GRAPHS", 1)
    model = make_tiny_model()
    options = {"assistant_model": make_perturbed_copy(model), "max_new_tokens": 4}

    def count_objects_after(call_count):
        for index in range(call_count):
            usd.generate(model, torch.tensor([[2 + index, 3]], device=model.device), **options)
        gc.collect()
        return len(gc.get_objects())

    assert -count_objects_after(5) + count_objects_after(50) < 25


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("Hi", {"temprature": 1}, TypeError, "temprature"),
        ("Hi", {"num_return_sequences": 2}, TypeError, "usd.generate"),
        ("Hi", {"temperature": -1}, ValueError, "temperature"),
        ("Hi", {"temperature": float("nan")}, ValueError, "temperature"),
        ("Hi", {"temperature": "hot"}, ValueError, "temperature"),
        ("Hi", {"temperature": 0.5, "do_sample": False}, ValueError, "do_sample"),
        ("Hi", {"top_p": 1.5}, ValueError, "top_p"),
        ("Hi", {"top_k": 2.5}, ValueError, "top_k"),
        ("Hi", {"min_p": 2}, ValueError, "min_p"),
        ("Hi", {"max_new_tokens": 0}, ValueError, "max_new_tokens"),
        ("Hi", {"stop_strings": [""]}, ValueError, "stop_strings"),
        ("Hi", {"num_beams": 2}, ValueError, "beam"),
        ("word " * 3000, {}, ValueError, "context is 2048"),
        ("x" * 200_000, {}, ValueError, "200000 characters"),
        ("a\ud800", {}, ValueError, "Unicode"),
        (["Hi", "Ho"], {}, TypeError, "complete_many"),
        ([{"content": "Hi"}], {}, ValueError, "role"),
        ([], {}, ValueError, "empty"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_invalid_input_raises_before_a_stream_starts(pair, prompt, options, error, message):
    with pytest.raises(error, match=message):
        pair.stream(prompt, **options)


def test_unsupported_prompts_are_rejected():
    pair = usd.Pair(
        make_tiny_model_for(load_tokenizer(GPT2), bos_token_id=None), load_tokenizer(GPT2)
    )
    with pytest.raises(ValueError, match="empty"):
        pair.complete("")
    with pytest.raises(ValueError, match="no chat template"):
        pair.complete(CHAT)
    with pytest.raises(TypeError, match="list of prompts"):
        pair.complete_many("Hi")


def test_two_tokenizers_of_one_size_with_permuted_ids(steps):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    permutation = torch.randperm(256, generator=torch.Generator().manual_seed(0))
    tokenizers = [
        make_byte_tokenizer(letters),
        make_byte_tokenizer([letters[index] for index in permutation]),
    ]
    model = make_tiny_model(vocabulary=256)
    head = model.lm_head.weight.data
    head[47:94], head[94:] = -head[:47], 0  # It generates only ASCII: no partial UTF-8.
    drafter = copy.deepcopy(model)
    for layer in (drafter.lm_head, drafter.model.embed_tokens):
        layer.weight.data = layer.weight.data[permutation]
    inputs = encode_batch(tokenizers[0], "abc")
    expected = model.generate(**inputs, max_new_tokens=21)[0, 3:].tolist()
    for method in ("text", "intersection"):
        pair = usd.Pair(model, tokenizers[0], drafter, tokenizers[1])
        completion = pair.complete("abc", max_new_tokens=21, num_assistant_tokens=3, method=method)
        assert completion.token_ids == expected
        # A draft tree holds the most probable paths, which may exclude the greedy one.
        assert completion.stats.passes <= (6 if method == "intersection" else 8)


def make_byte_fallback_tokenizer():
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    backend.train_from_iterator([argparse.__doc__], trainers.BpeTrainer())
    trained = backend.get_vocab()
    state = json.loads(backend.to_str())
    state["model"]["vocab"] |= {f"<0x{byte:02X}>": len(trained) + byte for byte in range(256)}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(state)))


@pytest.fixture(scope="module")
def families():
    names = {"byte-level": GPT2, "unigram": "google-t5/t5-small"}
    names["wordpiece"] = "google-bert/bert-base-uncased"
    tokenizers = {family: load_tokenizer(name) for family, name in names.items()}
    tokenizers["byte-fallback"] = make_byte_fallback_tokenizer()
    return {
        family: (make_tiny_model_for(tokenizer), tokenizer)
        for family, tokenizer in tokenizers.items()
    }


@pytest.mark.parametrize(
    ("target", "drafter"),
    list(product(["byte-level", "byte-fallback", "unigram", "wordpiece"], repeat=2)),
)
def test_every_pair_of_tokenizer_families_equals_plain_decoding(families, target, drafter):
    pair = usd.Pair(*families[target], *families[drafter])
    prompt = "Unbelievable {text},\n中文 and 😀"
    for options in ({}, {"temperature": 1, "seed": 2}):
        plain = pair.complete(prompt, method="plain", max_new_tokens=10, **options)
        completion = pair.complete(prompt, **SHORT, **options)
        assert completion.token_ids == plain.token_ids and completion.stats.drafted


def test_an_answer_has_no_prefix_space(families):
    model, tokenizer = families["unigram"]
    ids = iter(tokenizer("Good day").input_ids * 2)
    options = {"prefix_allowed_tokens_fn": lambda *_: [next(ids)], "eos_token_id": 1}
    assert usd.Pair(model, tokenizer).complete("Hi", **options).text == " Good day"
    seq2seq_pair = usd.Pair(make_tiny_model_for(tokenizer, family="t5"), tokenizer)
    assert seq2seq_pair.complete("Hi", **options).text == "Good day"
