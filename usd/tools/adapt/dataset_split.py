"""The split of the prompts into a validation set and an ordered training set."""

import random
from collections.abc import Iterator, Sequence

from usd.api.prompt_encoding import Prompt
from usd.tools.adapt.teacher_data import PromptSample, split_response
from usd.tools.model_digest import digest_value

MAX_VALIDATION_PROMPTS = 16
MAX_SAMPLES_PER_PROMPT = 8  # Further sampled outputs for one prompt add little information.


class DatasetSplit:
    """Sample indices are stable: first the validation set, then the training set, repeated."""

    def __init__(self, prompts: Sequence[Prompt], do_sample: bool) -> None:
        rows = list(map(split_response, prompts))
        self.digest = digest_value(list(map(digest_value, rows)))
        random.Random(0).shuffle(rows)
        distinct = list({digest_value(prompt): prompt for prompt, _ in rows}.items())
        if len(distinct) < 2:
            raise ValueError("prompts needs at least two different prompts: one is held out.")
        held_out = dict(distinct[: min(MAX_VALIDATION_PROMPTS, -(-len(distinct) // 10))])
        self._rows = [row for row in rows if digest_value(row[0]) not in held_out]
        self._repeat_count = MAX_SAMPLES_PER_PROMPT if do_sample else 1
        # Given responses are dropped here, since drafts depend on the target's sampling noise.
        self.validation_set = [PromptSample(*item) for item in enumerate(held_out.values())]

    def get_training_sample(self, index: int) -> PromptSample:
        prompt, response = self._rows[(index - len(self.validation_set)) % len(self._rows)]
        return PromptSample(index, prompt, response)

    def iterate_training_set(self) -> Iterator[PromptSample]:
        """Yield the training samples. One with a given response is not repeated."""
        start, count = len(self.validation_set), len(self._rows)
        samples = map(self.get_training_sample, range(start, start + self._repeat_count * count))
        return (item for item in samples if item.response is None or item.index < start + count)
