"""JSON schemas: what is rejected, what is enforced, and the independence of a grammar's copies."""

import json
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from types import MappingProxyType

import llguidance
import pytest
import torch
from tokenizers.pre_tokenizers import ByteLevel

from tests.model_factories import make_byte_tokenizer
from usd.sampling.structured_output import grammar as grammar_module
from usd.sampling.structured_output.compiler import find_exceeded_limit
from usd.sampling.structured_output.grammar import Grammar
from usd.sampling.structured_output.schema_validation import SchemaError
from vocab_maps import Vocabulary

EOS_ID = 256
UNIQUE_ITEMS = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
slow = partial(pytest.param, marks=pytest.mark.slow)


@cache
def get_vocabulary():
    return Vocabulary.from_tokenizer(make_byte_tokenizer([*sorted(ByteLevel.alphabet()), "<eos>"]))


def compile_schema(schema):
    return Grammar(schema, get_vocabulary(), frozenset({EOS_ID}), 0)


def encode_text(text):
    return get_vocabulary().encode_continuations([text.encode()])[0]


def get_allowed_ids(grammar, ids):
    scores = grammar(torch.tensor([ids], dtype=torch.long), torch.zeros(1, EOS_ID + 1))
    return scores[0].isfinite().nonzero()[:, 0].tolist()


def accepts_value(grammar, value):
    matcher, ids = grammar.copy(0), [*encode_text(json.dumps(value)), EOS_ID]
    return all(ids[index] in get_allowed_ids(matcher, ids[:index]) for index in range(len(ids)))


def make_chain(length, wrap_reference=dict, naming="pointer"):
    def make_reference(index):
        uris = {"pointer": f"#/$defs/d{index}", "$anchor": f"#d{index}", "$id": f"urn:d{index}"}
        return {"$ref": uris[naming]}

    definitions = {
        f"d{index}": wrap_reference(make_reference(index + 1)) for index in range(length)
    }
    definitions[f"d{length}"] = {"type": "null"}
    for name, definition in definitions.items():
        if naming != "pointer":
            definition[naming] = name if naming == "$anchor" else f"urn:{name}"
    return {"$defs": definitions, **make_reference(0)}


def make_object(property_count, required=True):
    properties = {f"p{index}": {"type": "integer"} for index in range(property_count)}
    return {"type": "object", "properties": properties, "required": list(properties) * required}


def make_exponential_schema():
    schema = {"type": "object"}
    for _ in range(35):
        schema = {"type": "object", "properties": {"a": schema}, "anyOf": [{"type": "object"}] * 2}
    return schema


def make_late_array(items, count, **keywords):
    """The forced text follows a free choice, so the first mask doesn't reach it."""
    return {"prefixItems": [{"type": "boolean"}], "items": items, "minItems": count, **keywords}


def make_late_doubling_schema():
    def double(reference):
        return {"type": "object", "properties": dict.fromkeys("ab", reference), "required": [*"ab"]}

    definitions = make_chain(40, double)["$defs"]
    return make_late_array({"$ref": "#/$defs/d0"}, 2, **{"$defs": definitions})


def make_circular_schema():
    schema = {"type": "array"}
    schema["items"] = schema
    return schema


@pytest.mark.parametrize(
    ("make_schema", "limit"),
    [
        (lambda: make_chain(1000), "stack"),
        (lambda: make_chain(1000, lambda ref: {"properties": {"next": ref}}), "stack"),
        slow(lambda: make_chain(1000, lambda ref: {"anyOf": [ref, {"type": "null"}]}), "stack"),
        slow(lambda: make_chain(1000, lambda ref: {"allOf": [ref]}), "stack"),
        slow(lambda: make_chain(1000, lambda ref: {"items": ref}), "stack"),
        slow(lambda: make_chain(1000, naming="$anchor"), "stack"),
        slow(lambda: make_chain(1000, naming="$id"), "stack"),
        slow(lambda: make_object(13_000), "10000 properties"),
        slow(lambda: make_object(20_000), "50000 subschemas"),
        pytest.param(
            make_exponential_schema,
            "512 MiB of memory|5 seconds",
            marks=[pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="rlimit")],
        ),
        (lambda: make_object(1001, required=False), "1001 properties .* limit is 1000"),
        (lambda: {"type": "array", "items": {"const": 1}, "minItems": 10**9}, "16384"),
        (lambda: make_late_array({"const": "a" * 50_000}, 2000), "1048576 bytes"),
        (lambda: make_late_array({"type": "string", "pattern": "^a{999}$"}, 9999), "1048576 bytes"),
        (make_late_doubling_schema, "1048576 bytes"),
        (make_circular_schema, "nested more than 120"),
    ],
)
def test_a_schema_beyond_a_limit_is_rejected(make_schema, limit):
    with pytest.raises(SchemaError, match=limit):
        compile_schema(make_schema())


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"maximum": float("nan")}, "NaN"),
        ({"default": float("inf")}, "float64"),
        ({"maximum": 10**5000}, "float64"),
        ({"enum": {1, 2}}, "type set"),
        ({"const": b"a"}, "type bytes"),
        ({"properties": {1: {}}}, "key"),
        ({"const": "\ud800"}, "not valid JSON"),
        ({"const": 2**53 + 1}, "rounded"),
        ({"enum": [[{"id": 2**70}]]}, "rounded"),
        ({"type": "integer", "minimum": 2**70, "maximum": 2**71}, "int64"),
        ({"$ref": "#"}, "no JSON text"),
        (UNIQUE_ITEMS, "uniqueItems"),
        ({"type": "array", "items": UNIQUE_ITEMS}, "uniqueItems"),
    ],
)
def test_an_invalid_schema_is_rejected(schema, reason):
    with pytest.raises(SchemaError, match=f"json_schema can't be enforced: .*{reason}"):
        compile_schema(schema)


@pytest.mark.parametrize(
    ("bounds", "valid", "invalid"),
    [
        ({"type": "integer", "maximum": 2**70}, 2**62, 2**70 + 1),
        ({"type": "number", "maximum": 2**70}, 1.5, 2**71),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -(2**62), 2**63),
        ({"type": "integer", "maximum": 2**53 + 3}, 2**53, 2**53 + 4),
        ({"type": "integer", "exclusiveMinimum": 2**55}, 2**56, 2**55),
    ],
)
def test_large_bounds_are_enforced(bounds, valid, invalid):
    grammar = compile_schema({"properties": {"enum": bounds}})
    assert accepts_value(grammar, {"enum": valid})
    assert not accepts_value(grammar, {"enum": invalid})


def test_x_guidance_is_ignored_as_a_keyword_and_kept_as_a_name():
    options = {"x-guidance": {"item_separator": ";", "whitespace_flexible": True}}
    properties = {"x-guidance": {"const": options}, "b": {"enum": ((1, 2),), **options}}
    schema = {"properties": MappingProxyType(properties), "required": list(properties), **options}
    grammar = compile_schema(schema)
    assert accepts_value(grammar, {"x-guidance": options, "b": [1, 2]})
    assert not accepts_value(grammar, {"x-guidance": {}, "b": [1, 2]})
    assert "x-guidance" in schema


def test_a_recursive_schema_is_enforced():
    children = {"type": "array", "items": {"$ref": "#"}}
    grammar = compile_schema({"type": "object", "properties": {"children": children}})
    assert accepts_value(grammar, {"children": [{"children": [{}, {}]}]})
    assert not accepts_value(grammar, {"children": [{"children": [1]}]})


def test_a_long_chain_compiles_in_a_thread_with_a_small_stack():
    previous_size = threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as executor:
            grammar = executor.submit(compile_schema, make_chain(500)).result()
    finally:
        assert threading.stack_size(previous_size) == 256 << 10
    assert accepts_value(grammar, None)


@pytest.mark.slow
def test_large_objects_are_enforced():
    value = {f"p{index}": index for index in range(5000)}
    grammar, ids = compile_schema(make_object(5000)), encode_text(json.dumps(value))
    assert get_allowed_ids(grammar.copy(0), ids) == [EOS_ID]
    assert not accepts_value(grammar, {"p0": 0, "p2": 2})
    grammar = compile_schema(make_object(1000, required=False))
    assert accepts_value(grammar, {"p0": 0, "p999": 1})
    assert not accepts_value(grammar, {"p0": 0, "p999": "a"})


def test_a_long_forced_text_fails_where_it_starts():
    grammar = compile_schema({"enum": ["a", "b" * 20_000]})
    assert accepts_value(grammar, "a")
    assert grammar.get_forced_tokens(encode_text('"b')) == []
    with pytest.raises(SchemaError, match="16384"):
        get_allowed_ids(grammar, encode_text('"b'))


def test_a_copy_starts_in_the_initial_state():
    grammar = compile_schema({"type": "boolean"})
    assert grammar.get_forced_tokens(encode_text("t")) == encode_text("rue")
    assert grammar.copy(2).get_forced_tokens(encode_text("..f")) == encode_text("alse")
    assert grammar.get_forced_tokens(encode_text("tr")) == encode_text("ue")


@pytest.fixture
def compilations(monkeypatch):
    """The arguments of each compilation in this process."""
    calls, compile_matcher = [], grammar_module.compile_matcher
    monkeypatch.setattr(
        grammar_module,
        "compile_matcher",
        lambda *args: calls.append(args) or compile_matcher(*args),
    )
    return calls


def test_copies_do_not_exhaust_each_others_lexer(monkeypatch, compilations):
    small_limits = partial(llguidance.LLParserLimits, max_lexer_states=400)
    monkeypatch.setattr(llguidance, "LLParserLimits", small_limits)
    grammar = compile_schema({"type": "string", "pattern": "^[ab]*a[ab]{12}$"})
    generator, quote = random.Random(0), encode_text('"')
    copies = [(grammar.copy(0), "".join(generator.choices("ab", k=30))) for _ in range(20)]
    for length in range(31):
        for duplicate, text in copies:
            allowed_ids = get_allowed_ids(duplicate, quote + encode_text(text[:length]))
            can_end = length > 12 and text[length - 13] == "a"
            assert allowed_ids == quote * can_end + encode_text("ab")
        if len(compilations) > 2:
            return
    pytest.fail("The lexer's limit was not reached.")


def test_copies_that_all_fail_do_not_compile_once_each(compilations):
    grammar = compile_schema({"type": "boolean"})
    for duplicate in [grammar.copy(0) for _ in range(16)]:
        with pytest.raises(SchemaError):
            get_allowed_ids(duplicate, encode_text("x"))
    assert len(compilations) == 1 + grammar_module.MAX_FAILURES
    assert accepts_value(grammar, True)


def test_a_subprocess_failure_is_not_a_schema_error(monkeypatch, tmp_path):
    (tmp_path / "llguidance.py").write_text("raise ImportError('broken installation')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="broken installation"):
        find_exceeded_limit("{}")
