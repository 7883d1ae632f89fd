"""Token bytes, derived from the steps of a `tokenizers` decoder.

A token's bytes are what it adds in the middle of a text, so effects at the text's ends are ignored.
"""

import re
from collections.abc import Callable
from operator import methodcaller
from typing import Any

from vocab_maps.backend import UnsupportedTokenizerError

Step = dict[str, Any]  # One step of a tokenizer's pipeline, as in tokenizer.json.

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _build_byte_level_table() -> dict[int, int]:
    """Return GPT-2's alphabet: printable bytes map to themselves, and the others follow U+00FF."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = [byte for byte in range(256) if byte not in printable]
    table = {256 + index: byte for index, byte in enumerate(others)}
    # Characters outside the alphabet must fail to encode as Latin-1.
    return table | {byte: byte if byte in printable else 0xFFFF for byte in range(256)}


_BYTE_LEVEL = _build_byte_level_table()


def decode_byte_level(spelling: str) -> bytes:
    try:
        return spelling.translate(_BYTE_LEVEL).encode("latin-1")
    except UnicodeEncodeError:
        return spelling.encode()


def decode_byte_fallback(spelling: str) -> bytes:
    match = _BYTE_TOKEN.fullmatch(spelling)
    return bytes.fromhex(match[1]) if match else spelling.encode()


def flatten_steps(step: Step | None) -> list[Step]:
    """Return the steps of a normalizer, pre-tokenizer or decoder, with sequences unpacked."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    children = next(value for value in step.values() if isinstance(value, list))
    return [leaf for child in children for leaf in flatten_steps(child)]


def parse_decoder(steps: list[Step]) -> tuple[Callable[[str], bytes], str]:
    """Return a function from a token string to its bytes, and the marker for a space."""
    if not steps:
        raise UnsupportedTokenizerError("it has no decoder, so its tokens' text is undefined")
    rewrites: list[Callable[[str], str]] = []
    to_bytes: Callable[[str], bytes] = str.encode
    space_sign = " "
    fused = False  # Once the tokens are joined, later steps see the whole text.
    for step in steps:
        match step:
            case {"type": "Fuse"}:
                fused = True
            case {"type": "Strip"} if fused:
                pass
            case {"type": "ByteLevel"} if to_bytes is not decode_byte_level:
                to_bytes, space_sign, fused = decode_byte_level, "Ġ", True
            case {"type": "ByteFallback"} if not fused:
                to_bytes = decode_byte_fallback
            case {"type": "Metaspace", "replacement": marker} if not fused:
                rewrites.append(methodcaller("replace", marker, " "))
                space_sign = marker
            case {"type": "Replace", "pattern": {"String": old}, "content": new} if (
                # One character can't span tokens, so joining them first changes nothing.
                not fused or (len(old) == 1 and to_bytes is not decode_byte_level)
            ):
                rewrites.append(methodcaller("replace", old, new))
                space_sign = old if new == " " else space_sign
            case {"type": "WordPiece", "prefix": prefix} if not fused:
                rewrites.append(_make_word_piece_rewrite(prefix))
                space_sign = f"no {prefix}"
            case _:
                raise UnsupportedTokenizerError(f"its decoder has the unknown step {step}")

    def decode(spelling: str) -> bytes:
        for rewrite in rewrites:
            spelling = rewrite(spelling)
        return to_bytes(spelling)

    return (decode if rewrites else to_bytes), space_sign


def _make_word_piece_rewrite(prefix: str) -> Callable[[str], str]:
    return lambda piece: piece.removeprefix(prefix) if piece.startswith(prefix) else " " + piece
