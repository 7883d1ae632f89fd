"""Compare two tokenizers without loading any weights."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from transformers import AutoTokenizer

from vocab_maps import Translator, Vocabulary, align, get_translator

MAX_UNMAPPED_TOKENS = 12


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # Its bytes, with \xNN for part of a character; a special token's string.
    mapped: bool


@dataclass(frozen=True)
class UnmappedToken:
    token: Token
    count: int | None  # Occurrences in the text, if one was given.


@dataclass(frozen=True)
class OverlapCount:
    shared: int
    total: int


@dataclass(frozen=True)
class TokenizerReport:
    name: str
    family: str
    space_sign: str
    size: int
    vocabulary_overlap: OverlapCount
    text_overlap: OverlapCount | None
    commonest_unmapped: list[UnmappedToken]


@dataclass(frozen=True)
class AlignedSpan:
    """The tokens of both tokenizers between two consecutive shared token boundaries."""

    target: list[Token]
    draft: list[Token]


@dataclass(frozen=True)
class VocabularyReport:
    target: TokenizerReport
    draft: TokenizerReport
    identical: bool
    alignment: list[AlignedSpan] | None


def compare_vocabularies(
    target: str,
    draft: str,
    text: str | None = None,
    *,
    revision: str | None = None,
    draft_revision: str | None = None,
    local_files_only: bool = False,
    trust_remote_code: bool = False,
) -> VocabularyReport:
    """Compare the tokenizers of two hub names or directories, and how they split `text`."""
    options = {"local_files_only": local_files_only, "trust_remote_code": trust_remote_code}
    target_tokenizer = _load_tokenizer(target, revision, options)
    draft_tokenizer = _load_tokenizer(draft, draft_revision, options)
    from_target = get_translator(target_tokenizer, draft_tokenizer)
    from_draft = get_translator(draft_tokenizer, target_tokenizer)
    alignment = None
    if text is not None:
        alignment = [
            AlignedSpan(_get_tokens(from_target, span.a_ids), _get_tokens(from_draft, span.b_ids))
            for span in align(text, target_tokenizer, draft_tokenizer)
            if span.a_ids or span.b_ids
        ]
    target_report = _describe_tokenizer(target, from_target, text)
    draft_report = _describe_tokenizer(draft, from_draft, text)
    return VocabularyReport(target_report, draft_report, from_draft.identical, alignment)


def _load_tokenizer(name: str, revision: str | None, options: dict[str, bool]) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision or "main", **options)
        Vocabulary.from_tokenizer(tokenizer)
    except ValueError as error:  # The message doesn't say which of the two tokenizers failed.
        raise ValueError(f"Can't use the tokenizer of {name}: {error}") from error
    return tokenizer


def _get_tokens(translator: Translator, token_ids: Iterable[int]) -> list[Token]:
    vocabulary, tokens = translator.draft, []
    for token_id in token_ids:
        data = vocabulary.token_bytes[token_id]
        text = data.decode(errors="backslashreplace") if data else vocabulary.spellings[token_id]
        tokens.append(Token(token_id, text or "", bool(translator.draft_to_target[token_id] >= 0)))
    return tokens


def _describe_tokenizer(name: str, translator: Translator, text: str | None) -> TokenizerReport:
    """Return the report on the tokenizer from which `translator` maps."""
    vocabulary = translator.draft

    def count_overlap(sample: str | None) -> OverlapCount:
        overlap = translator.overlap(sample)
        return OverlapCount(overlap.draft_shared, overlap.draft_total)

    if text is None:
        # Token ids ascend from frequent to rare, except in the single-character alphabet.
        token_ids = [
            token_id
            for token_id in translator.suppression_mask().nonzero()[0].tolist()
            if len((vocabulary.token_bytes[token_id] or b"").decode(errors="ignore").lstrip()) > 1
        ]
        unmapped = [UnmappedToken(token, None) for token in _get_tokens(translator, token_ids)]
    else:
        counts = Counter(_get_tokens(translator, vocabulary.encode(text))).most_common()
        unmapped = [UnmappedToken(token, count) for token, count in counts if not token.mapped]
    return TokenizerReport(
        name=name,
        family=vocabulary.family,
        space_sign=vocabulary.space_sign,
        size=len(vocabulary),
        vocabulary_overlap=count_overlap(None),
        text_overlap=None if text is None else count_overlap(text),
        commonest_unmapped=unmapped[:MAX_UNMAPPED_TOKENS],
    )
