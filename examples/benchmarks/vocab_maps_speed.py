"""Time vocab_maps: building a translator, appending to a text, and runs of one character.

    python examples/benchmarks/vocab_maps_speed.py DRAFT TARGET [MORE ...]

Each argument is a tokenizer's hub name or directory. The translator is built for the first two.
"""

import argparse
import inspect
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from vocab_maps import Retokenizer, Vocabulary, get_translator

CHINESE = "我们 今天 学习 语言 模型 的 一个 方法 可以 提高 速度 但是 结果 不会 改变 因为 中国 ， 。"
APPEND_BYTES = 4  # About one token.
APPENDS = 2000


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def median_microseconds(action: Callable[[], object]) -> float:
    return 1e6 * statistics.median(seconds(action) for _ in range(200))


def sample_texts() -> dict[str, str]:
    return {
        "English": " ".join(" ".join(topics.values()).split()),
        "code": inspect.getsource(argparse),
        "Chinese": "".join(random.Random(0).choices(CHINESE.split(), k=20_000)),
    }


def append_microseconds(vocabulary: Vocabulary, text: str, after: int) -> float:
    """The median time of an append, with the same appends whatever the length before them."""
    retokenizer = Retokenizer(vocabulary)
    retokenizer.append((text * (after // len(text) + 1))[-after:].encode())
    data = text.encode()
    return 1e6 * statistics.median(
        seconds(partial(retokenizer.append, data[start : start + APPEND_BYTES]))
        for start in range(0, APPENDS * APPEND_BYTES, APPEND_BYTES)
    )


def run_seconds(vocabulary: Vocabulary, character: str, length: int) -> float:
    retokenizer = Retokenizer(vocabulary)
    step = partial(retokenizer.append, character.encode() * 10)
    return sum(seconds(step) for _ in range(length // 10))


def time_translator(draft: object, target: object) -> None:
    build = seconds(lambda: get_translator(draft, target))
    translator = get_translator(draft, target)
    print(f"Translator, {len(translator.draft):,} to {len(translator.target):,} ids")
    print(f"  build, reading both tokenizers  {build:8.2f} s")
    print(
        f"  first_target_token, on first use{seconds(lambda: translator.first_target_token):8.2f} s"
    )
    print(f"  cache hit{median_microseconds(lambda: get_translator(draft, target)):31.0f} µs")


def time_vocabulary(name: str, vocabulary: Vocabulary, texts: dict[str, str]) -> None:
    print(f"{name} ({vocabulary.family})")
    paths = [texts["English"][start : start + 14].encode() for start in range(0, 2400, 100)]
    batch = median_microseconds(lambda: vocabulary.encode_continuations(paths))
    print(f"  24 continuations of 14 bytes: {batch:.0f} µs")
    for kind, text in texts.items():
        short, long = (append_microseconds(vocabulary, text, after) for after in (1000, 1_000_000))
        print(
            f"  append, {kind}: {short:.0f} µs after 1,000 characters, {long:.0f} after 1,000,000"
        )
    for character in "a 1中":
        short, long = (run_seconds(vocabulary, character, length) for length in (10_000, 100_000))
        print(f"  run of {character!r}: {short:.2f} s for 10,000, {long:.2f} s for 100,000")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("draft")
    parser.add_argument("target")
    parser.add_argument("more", nargs="*")
    arguments = parser.parse_args()
    names = [arguments.draft, arguments.target, *arguments.more]
    tokenizers = [AutoTokenizer.from_pretrained(name) for name in names]
    time_translator(*tokenizers[:2])
    texts = sample_texts()
    for name, tokenizer in zip(names, tokenizers, strict=True):
        time_vocabulary(Path(name).name, Vocabulary.from_tokenizer(tokenizer), texts)


if __name__ == "__main__":
    main()
