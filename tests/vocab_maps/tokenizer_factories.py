"""The tokenizers under test: from the hub, from local directories, and trained here."""

import io
import os
import random
import tempfile
from functools import cache
from pathlib import Path

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer, BertGenerationTokenizer, ByT5Tokenizer

from vocab_maps import Vocabulary

HUB = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "roberta": "FacebookAI/roberta-base",
    "whisper": "openai/whisper-tiny",
    "t5": "google-t5/t5-small",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "bert-cased": "google-bert/bert-base-cased",
    "bert-uncased": "google-bert/bert-base-uncased",
}
_DIRECTORY = os.environ.get("USD_TEST_TOKENIZERS")
LOCAL = (
    {p.name: str(p) for p in sorted(Path(_DIRECTORY).iterdir()) if p.is_dir()} if _DIRECTORY else {}
)

_SAMPLE = (
    "the cat sat on a mat un believable unbelievable Hi it's they'll café naïve 中文 字符 你好世界 "
    "привет 😀 123 4567 2024 000 def f(x): return x==1 ... ---- aaaa hahaha A b , . ! ? \n \n\n \t"
)
WORDS = _SAMPLE.split(" ")
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def make_corpus(seed=0):
    rng = random.Random(seed)
    separators = ["", " ", " ", " ", " ", "    "]
    return [
        "".join(rng.choice(WORDS) + rng.choice(separators) for _ in range(12)) for _ in range(200)
    ]


def train_tokenizer(model, trainer, *, normalizer=None, pre_tokenizer=None, decoder=None, seed=0):
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoder
    tokenizer.train_from_iterator(make_corpus(seed), trainer)
    return tokenizer


def make_byte_trainer():
    return trainers.BpeTrainer(
        vocab_size=450,
        initial_alphabet=pre.ByteLevel.alphabet(),
        special_tokens=["</s>"],
        show_progress=False,
    )


def make_byte_level(pre_tokenizer=None, normalizer=None, seed=0):
    return train_tokenizer(
        models.BPE(),
        make_byte_trainer(),
        normalizer=normalizer,
        pre_tokenizer=pre_tokenizer or pre.ByteLevel(add_prefix_space=False),
        decoder=decoders.ByteLevel(),
        seed=seed,
    )


def make_digit_groups():
    split = pre.Split(Regex(LLAMA3_SPLIT), "isolated")
    steps = pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])
    return make_byte_level(steps, normalizers.NFC())


def with_added_tokens():
    tokenizer = make_byte_level(pre.ByteLevel(add_prefix_space=True), normalizers.NFKC())
    tokenizer.add_tokens(["   ", "<think>", "the cat sat on a mat and on a hat", "naïveté"])
    tokenizer.add_tokens([AddedToken("cat", single_word=True)])
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True, rstrip=True)])
    return tokenizer


def train_sentencepiece(model_type, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(make_corpus()),
        model_writer=model,
        model_type=model_type,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **{"vocab_size": 150, **options},
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def make_sentencepiece_bpe():
    return train_sentencepiece(
        "bpe",
        vocab_size=450,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=["<think>"],
    )


def make_byte_fallback(scheme):
    """Return SentencePiece BPE in the `tokenizers` format. `scheme` selects its leading space."""
    processor = make_sentencepiece_bpe()
    vocab = {processor.id_to_piece(i): i for i in range(len(processor))}
    merges = [
        (piece[:split], piece[split:])
        for piece in vocab
        for split in range(1, len(piece))
        if piece[:split] in vocab and piece[split:] in vocab
    ]
    model = models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    tokenizer = Tokenizer(model)
    if scheme == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=int(scheme != "never")),
        ]
    )
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return tokenizer


def make_unigram(unk_id=0):
    # The trainer of `tokenizers` is not deterministic, so the pieces come from SentencePiece's.
    processor = train_sentencepiece("unigram")
    pieces = [(processor.id_to_piece(i), processor.get_score(i)) for i in range(len(processor))]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=unk_id))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def make_word_piece():
    return train_tokenizer(
        models.WordPiece(unk_token="[UNK]"),
        trainers.WordPieceTrainer(vocab_size=200, special_tokens=["[UNK]"], show_progress=False),
        normalizer=normalizers.BertNormalizer(),
        pre_tokenizer=pre.BertPreTokenizer(),
        decoder=decoders.WordPiece(cleanup=False),
    )


def make_wrapped_sentencepiece():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "spiece.model")
        path.write_bytes(train_sentencepiece("unigram").serialized_model_proto())
        return BertGenerationTokenizer(str(path))


TRAINED = {
    "byte-level": make_byte_level,
    "digit-groups": make_digit_groups,
    "added-tokens": with_added_tokens,
    "fallback-first": lambda: make_byte_fallback("first"),
    "fallback-always": lambda: make_byte_fallback("always"),
    "fallback-never": lambda: make_byte_fallback("never"),
    "fallback-prepend": lambda: make_byte_fallback("prepend"),
    "unigram": make_unigram,
    "word-piece": make_word_piece,
    "spm-bpe": make_sentencepiece_bpe,
    "spm-unigram": lambda: train_sentencepiece("unigram"),
    "spm-wrapped": make_wrapped_sentencepiece,
    "byt5": ByT5Tokenizer,
}
NAMES = [*HUB, *LOCAL, *TRAINED]


@cache
def tokenizer(name):
    if name in TRAINED:
        return TRAINED[name]()
    return AutoTokenizer.from_pretrained({**HUB, **LOCAL}[name], model_max_length=10**9)


def load_vocabulary(name):
    return Vocabulary.from_tokenizer(tokenizer(name))


def encode_reference(source, text):
    """Return the ids that the library of the tokenizer `source` gives for `text`."""
    if isinstance(source, sentencepiece.SentencePieceProcessor):
        return source.encode(text)
    encoded = source.encode(text, add_special_tokens=False)
    return getattr(encoded, "ids", encoded)


def spell(vocabulary, ids):
    return b"".join(vocabulary.token_bytes[token_id] or b"" for token_id in ids)
