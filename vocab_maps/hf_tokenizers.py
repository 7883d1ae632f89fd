"""The backend for a `tokenizers.Tokenizer`, bare or inside a transformers tokenizer."""

import json
import re
from functools import partial
from typing import Any

from tokenizers import AddedToken, Tokenizer

from vocab_maps import backend
from vocab_maps.backend import Family, Span, TokenizerBackend, UnsupportedTokenizerError
from vocab_maps.decoders import Step, decode_byte_level, flatten_steps, parse_decoder

MAX_SERIAL_TEXTS = 256
_COMPONENTS = ("normalizer", "pre_tokenizer", "decoder")


def get_rust_tokenizer(tokenizer: Any) -> Any | None:
    unwrapped = getattr(tokenizer, "backend_tokenizer", tokenizer)
    return unwrapped if isinstance(unwrapped, Tokenizer) else None


def get_fingerprint(tokenizer: Any, rust_tokenizer: Any) -> object:
    return (
        _get_model_fingerprint(rust_tokenizer),
        len(rust_tokenizer.get_added_tokens_decoder()),
        [_serialize_component(rust_tokenizer, name) for name in _COMPONENTS],
        _splits_special_tokens(tokenizer, rust_tokenizer),
    )


def _get_model_fingerprint(rust_tokenizer: Any) -> object:
    model, size = rust_tokenizer.model, rust_tokenizer.get_vocab_size(False)
    sample = [model.id_to_token(token_id) for token_id in range(0, size, size // 16 + 1)]
    return size, sample, getattr(model, "dropout", None)


def _splits_special_tokens(tokenizer: Any, rust_tokenizer: Any) -> bool:
    # transformers overwrites the Rust flag on every call, so its own attribute takes precedence.
    return bool(getattr(tokenizer, "split_special_tokens", rust_tokenizer.encode_special_tokens))


def create_backend(tokenizer: Any, rust_tokenizer: Any) -> TokenizerBackend:
    model = rust_tokenizer.model
    states = (json.loads(_serialize_component(rust_tokenizer, name)) for name in _COMPONENTS)
    normalizer, pre_tokenizer, decoder = map(flatten_steps, states)
    decode, space_sign = parse_decoder(decoder)
    family = _get_family(model, {step["type"] for step in decoder})
    added = dict(sorted(rust_tokenizer.get_added_tokens_decoder().items()))
    control_ids = backend.get_control_ids(tokenizer, added) | _get_unknown_ids(model)

    spellings = _get_spellings(rust_tokenizer, added)
    token_bytes = [None if spelling is None else decode(spelling) for spelling in spellings]
    for token_id, token in added.items():
        # Such a token is matched as raw text, so its "é" is not the byte-level symbol for 0xE9.
        if decode is decode_byte_level and model.id_to_token(token_id) is None:
            token_bytes[token_id] = token.content.encode()
    for token_id in control_ids:
        token_bytes[token_id] = None

    encoder = _build_encoder(model, normalizer, pre_tokenizer, added)
    encoder.encode_special_tokens = _splits_special_tokens(tokenizer, rust_tokenizer)
    literal = {i: AddedToken(token.content, special=i in control_ids) for i, token in added.items()}
    suffix_encoder = _build_encoder(model, *_remove_rewrites(normalizer, pre_tokenizer), literal)
    suffix_encoder.encode_special_tokens = True
    encode_suffixes = partial(_encode_batch, suffix_encoder)

    contents = [token.content.encode() for token in added.values()]
    # After a normalizer, text that is different from a token's content, and longer, can match it.
    normalized = [token.content for token in added.values() if normalizer and token.normalized]
    lengths = [*map(len, contents), *(3 * len(content) for content in normalized)]
    first_bytes = frozenset(content[0] for content in contents if content)
    model_fingerprint = _get_model_fingerprint(encoder)
    return TokenizerBackend(
        family=family,
        space_sign=space_sign,
        spellings=spellings,
        token_bytes=token_bytes,
        eos_id=backend.get_special_id(tokenizer, "eos"),
        bos_id=backend.get_special_id(tokenizer, "bos"),
        max_added_token_bytes=max(lengths, default=0),
        added_token_first_bytes=backend.ALL_BYTES if normalized else first_bytes,
        settings=(normalizer, pre_tokenizer, repr(added), encoder.encode_special_tokens),
        serialize_model=model.__getstate__,
        encode=partial(_encode_text, encoder),
        encode_with_spans=partial(_encode_with_spans, encoder),
        encode_continuations=_skip_encoding if family == "WordPiece" else encode_suffixes,
        is_valid=lambda: _get_model_fingerprint(encoder) == model_fingerprint,
    )


def _serialize_component(rust_tokenizer: Any, name: str) -> bytes:
    component = getattr(rust_tokenizer, name)
    try:
        return b"null" if component is None else component.__getstate__()
    except Exception as error:  # tokenizers raises no narrower type.
        raise UnsupportedTokenizerError(f"its {name} is custom Python code") from error


def _get_family(model: Any, decoder_types: set[str]) -> Family:
    if (model_type := type(model).__name__) not in ("BPE", "Unigram", "WordPiece"):
        raise UnsupportedTokenizerError(f"its model is {model_type}, not BPE, Unigram or WordPiece")
    if getattr(model, "dropout", None):
        raise UnsupportedTokenizerError("its BPE dropout makes encoding random")
    if suffix := getattr(model, "end_of_word_suffix", None):
        raise UnsupportedTokenizerError(f"its model has end_of_word_suffix={suffix!r}")
    if "WordPiece" in decoder_types:
        return "WordPiece"
    if prefix := getattr(model, "continuing_subword_prefix", None):
        raise UnsupportedTokenizerError(f"its decoder ignores its subword prefix {prefix!r}")
    if model_type == "Unigram":
        return "Unigram"
    return "byte-level BPE" if "ByteLevel" in decoder_types else "SentencePiece BPE"


def _get_unknown_ids(model: Any) -> set[int]:
    if type(model).__name__ == "Unigram":  # It has no `unk_token` attribute.
        match = re.search(rb'"unk_id":(\d+)', model.__getstate__())
        return {int(match[1])} if match else set()
    return {model.token_to_id(model.unk_token)} - {None} if model.unk_token else set()


def _get_spellings(tokenizer: Any, added: dict[int, Any]) -> list[str | None]:
    spellings = list(map(tokenizer.model.id_to_token, range(tokenizer.get_vocab_size(False))))
    # `get_vocab` is slow, and is needed only if unused ids push the last id beyond the size.
    last_id = max(tokenizer.get_vocab(False).values()) if None in spellings else -1
    spellings += map(tokenizer.id_to_token, range(len(spellings), max([last_id, *added]) + 1))
    for token_id in added:
        spellings[token_id] = tokenizer.id_to_token(token_id)
    return spellings


def _remove_rewrites(
    normalizer: list[Step], pre_tokenizer: list[Step]
) -> tuple[list[Step], list[Step]]:
    """Return both components without the steps that add, drop or rewrite text."""
    space_replacements = [step for step in normalizer if step.get("pattern") == {"String": " "}]
    overrides: dict[str, Step] = {
        "Metaspace": {"prepend_scheme": "never"},
        "ByteLevel": {"add_prefix_space": False},
    }
    kept_steps = (step for step in pre_tokenizer if step["type"] != "WhitespaceSplit")
    return space_replacements, [step | overrides.get(step["type"], {}) for step in kept_steps]


def _build_encoder(
    model: Any, normalizer: list[Step], pre_tokenizer: list[Step], added: dict[int, Any]
) -> Any:
    """Return a private `Tokenizer` for `model`, without padding or truncation.

    The model's tables are shared because copying 150,000 merges takes most of a second.
    """
    config = {
        "model": {"type": "BPE", "vocab": {}, "merges": []},
        "normalizer": {"type": "Sequence", "normalizers": normalizer} if normalizer else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizer},
    }
    encoder: Any = Tokenizer.from_str(json.dumps(config))
    encoder.model = model
    encoder.add_tokens(list(added.values()))
    if any(encoder.token_to_id(token.content) != token_id for token_id, token in added.items()):
        raise UnsupportedTokenizerError("the ids of its added tokens don't follow its model's")
    return encoder


def _try_encode(encoder: Any, text: str) -> Any | None:
    try:
        return encoder.encode(text, add_special_tokens=False)
    except Exception:  # A model without an unknown token raises on out-of-vocabulary characters.
        return None


def _encode_text(encoder: Any, text: str) -> list[int]:
    encoding = _try_encode(encoder, text)
    return _encode_with_spans(encoder, text)[0] if encoding is None else encoding.ids


def _encode_with_spans(encoder: Any, text: str) -> tuple[list[int], list[Span]]:
    unencodable = {char for char in set(text) if _try_encode(encoder, char) is None}
    indices = [index for index, char in enumerate(text) if char not in unencodable]
    if (encoding := _try_encode(encoder, "".join(text[index] for index in indices))) is None:
        return [], []
    starts, ends = [*indices, len(text)], [0, *(index + 1 for index in indices)]
    return encoding.ids, [(starts[start], ends[end]) for start, end in encoding.offsets]


def _encode_batch(encoder: Any, texts: list[str]) -> list[list[int]]:
    # A small batch finishes before the library's threads, which compete with torch's, can start.
    batches = [texts] if len(texts) > MAX_SERIAL_TEXTS else [[text] for text in texts]
    try:
        encode = partial(encoder.encode_batch_fast, add_special_tokens=False)
        return [encoding.ids for batch in batches for encoding in encode(batch)]
    except Exception:
        return [_encode_text(encoder, text) for text in texts]


def _skip_encoding(texts: list[str]) -> list[list[int]]:
    """Return no candidate ids, so that `Vocabulary` takes the longest match, as WordPiece does."""
    return [[] for _ in texts]
