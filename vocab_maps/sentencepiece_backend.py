"""The backends without the `tokenizers` library: SentencePiece, and byte tokenizers like ByT5."""

import copy
from collections.abc import Callable
from typing import Any

from vocab_maps import backend
from vocab_maps.backend import SENTINEL, Family, Span, TokenizerBackend, UnsupportedTokenizerError
from vocab_maps.decoders import decode_byte_fallback

_MULTIBYTE_TEXT = "a é中"
_LATIN_1 = frozenset(map(chr, range(256)))
# A SentencePieceProcessor may have been constructed with other defaults.
_OPTIONS = {"add_bos": False, "add_eos": False, "reverse": False, "enable_sampling": False}


def get_processor(tokenizer: Any) -> Any | None:
    unwrapped = getattr(tokenizer, "sp_model", tokenizer)
    return unwrapped if hasattr(unwrapped, "serialized_model_proto") else None


def is_byte_tokenizer(tokenizer: Any) -> bool:
    """Return whether `tokenizer` is a transformers tokenizer with one token per byte."""
    byte_tokens = list(_MULTIBYTE_TEXT.encode().decode("latin-1"))
    is_transformers = hasattr(tokenizer, "added_tokens_decoder")
    return is_transformers and tokenizer.tokenize(_MULTIBYTE_TEXT) == byte_tokens


def get_fingerprint(tokenizer: Any) -> object:
    if hasattr(tokenizer, "get_piece_size"):  # A bare processor can load another model in place.
        size = tokenizer.get_piece_size()
        return size, tokenizer.id_to_piece(list(range(0, size, size // 16 + 1)))
    return len(tokenizer), len(tokenizer.added_tokens_decoder), tokenizer.split_special_tokens


def create_backend(tokenizer: Any) -> TokenizerBackend:
    if not getattr(tokenizer, "sp_model", tokenizer).serialized_model_proto():
        raise UnsupportedTokenizerError("its SentencePieceProcessor has no model loaded")
    tokenizer = copy.deepcopy(tokenizer)
    processor: Any = get_processor(tokenizer)
    if tokenizer is processor:
        spellings = processor.id_to_piece(list(range(processor.get_piece_size())))
    else:
        spellings = _get_spellings(tokenizer)
    # A wrapper may renumber the pieces, as the fairseq models do.
    ids_by_piece = {spelling: token_id for token_id, spelling in enumerate(spellings)}
    sentinel_length = len(processor.encode(SENTINEL))

    def decode_piece(piece: str) -> bytes | None:
        index = processor.piece_to_id(piece)
        if processor.id_to_piece(index) == piece:
            if processor.is_control(index) or processor.is_unknown(index):
                return None
            if processor.is_byte(index):
                return decode_byte_fallback(piece)
        return piece.replace("▁", " ").encode()

    def encode_continuation(text: str) -> list[int]:
        pieces = processor.encode(SENTINEL + text, out_type=str)[sentinel_length:]
        return [ids_by_piece[piece] for piece in pieces if piece in ids_by_piece]

    return _build_backend(
        tokenizer,
        family="Unigram" if _is_unigram(processor) else "SentencePiece BPE",
        spellings=spellings,
        decode=decode_piece,
        model=processor.serialized_model_proto(),
        encode_continuation=encode_continuation,
        get_spans=lambda text: processor.encode_as_offset_mapping(text, **_OPTIONS)["offsets"],
    )


def create_byte_backend(tokenizer: Any) -> TokenizerBackend:
    tokenizer = copy.deepcopy(tokenizer)
    byte_ids = tokenizer.convert_tokens_to_ids([chr(byte) for byte in range(256)])
    return _build_backend(
        tokenizer,
        family="bytes",
        spellings=_get_spellings(tokenizer),
        decode=lambda spelling: spelling.encode("latin-1" if spelling in _LATIN_1 else "utf-8"),
        model=b"",
        encode_continuation=lambda text: [byte_ids[byte] for byte in text.encode()],
        get_spans=lambda text: [(i, i + 1) for i, char in enumerate(text) for _ in char.encode()],
    )


def _is_unigram(processor: Any) -> bool:
    # Only Unigram can rank segmentations, and the model's type is not exposed otherwise.
    try:
        return bool(processor.nbest_encode("a", nbest_size=1))
    except RuntimeError:
        return False


def _get_spellings(tokenizer: Any) -> list[str | None]:
    by_id = {token_id: spelling for spelling, token_id in tokenizer.get_vocab().items()}
    return [by_id.get(token_id) for token_id in range(max(by_id) + 1)]


def _build_backend(
    tokenizer: Any,
    family: Family,
    spellings: list[str | None],
    decode: Callable[[str], bytes | None],
    model: bytes,
    encode_continuation: Callable[[str], list[int]],
    get_spans: Callable[[str], list[Span]],
) -> TokenizerBackend:
    """Wrap a private copy of a tokenizer. `get_spans` is unaware of a wrapper's added tokens."""
    added = getattr(tokenizer, "added_tokens_decoder", {})
    control_ids = backend.get_control_ids(tokenizer, added)
    token_bytes = [
        None if spelling is None or token_id in control_ids else decode(spelling)
        for token_id, spelling in enumerate(spellings)
    ]
    options = {
        name: value
        for name, value in getattr(tokenizer, "init_kwargs", {}).items()
        if not name.endswith(("_file", "_path"))  # Equal tokenizers may have different paths.
    }
    options["split_special_tokens"] = getattr(tokenizer, "split_special_tokens", False)

    def encode(text: str) -> list[int]:
        if hasattr(tokenizer, "convert_tokens_to_ids"):
            return tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text))
        return tokenizer.encode(text, out_type=int, **_OPTIONS)

    def encode_with_spans(text: str) -> tuple[list[int], list[Span]]:
        token_ids, unknown_id = encode(text), getattr(tokenizer, "unk_token_id", None)
        contents = {i: token.content for i, token in added.items() if i != unknown_id}
        return token_ids, _compute_spans(text, token_ids, contents, get_spans)

    return TokenizerBackend(
        family=family,
        space_sign=" " if family == "bytes" else "▁",
        spellings=spellings,
        token_bytes=token_bytes,
        eos_id=backend.get_special_id(tokenizer, "eos"),
        bos_id=backend.get_special_id(tokenizer, "bos"),
        # SentencePiece doesn't expose which pieces are user-defined, so any of them may be.
        max_added_token_bytes=max(len(spelling.encode()) for spelling in spellings if spelling),
        added_token_first_bytes=backend.ALL_BYTES,
        settings=(type(tokenizer), repr(added), repr(options)),
        serialize_model=lambda: model,
        encode=encode,
        encode_with_spans=encode_with_spans,
        encode_continuations=lambda texts: [encode_continuation(text) for text in texts],
    )


def _compute_spans(
    text: str, token_ids: list[int], added: dict[int, str], get_spans: Callable[[str], list[Span]]
) -> list[Span]:
    """Return each token's span: by search for `added` tokens, and by `get_spans` between them."""
    spans: list[Span] = []
    start = 0

    def compute_segment_spans(token_count: int, end: int) -> list[Span]:
        segment = text[start:end]
        for stripped in (segment, segment.strip(), segment.lstrip(), segment.rstrip()):
            if len(relative_spans := get_spans(stripped)) == token_count:
                offset = start + segment.index(stripped)
                return [(offset + first, offset + last) for first, last in relative_spans]
        return [(start, end)] * token_count  # The wrapper rewrote the text before encoding it.

    for index, token_id in enumerate(token_ids):
        if token_id in added and (position := text.find(added[token_id], start)) >= 0:
            spans += compute_segment_spans(index - len(spans), position)
            start = position + len(added[token_id])
            spans.append((position, start))
    return spans + compute_segment_spans(len(token_ids) - len(spans), len(text))
