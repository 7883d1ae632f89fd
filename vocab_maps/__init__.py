"""Map tokens between tokenizers by their bytes."""

from vocab_maps.alignment import Group, align
from vocab_maps.backend import UnsupportedTokenizerError
from vocab_maps.retokenizer import Retokenizer
from vocab_maps.translator import Overlap, Translator, get_translator
from vocab_maps.vocabulary import Vocabulary

__all__ = [
    "Group",
    "Overlap",
    "Retokenizer",
    "Translator",
    "UnsupportedTokenizerError",
    "Vocabulary",
    "align",
    "get_translator",
]
