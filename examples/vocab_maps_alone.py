"""Move tokens from GPT-2's tokenizer to T5's with vocab_maps. No model is loaded."""

import numpy as np
from transformers import AutoTokenizer

from vocab_maps import Retokenizer, get_translator

gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2")
t5 = AutoTokenizer.from_pretrained("google-t5/t5-small")
translator = get_translator(draft_tokenizer=gpt2, target_tokenizer=t5)
draft, target = translator.draft, translator.target

print(f"{translator.overlap().draft_fraction:.0%} of GPT-2's tokens exist in T5.")

# "Ġcat" and "▁cat" are spelled differently and have the same bytes.
draft_ids = draft.encode(" The cat purred")
for draft_id in draft_ids:
    target_id = translator.draft_to_target[draft_id]
    target_token = target.spellings[target_id] if target_id >= 0 else "unmapped"
    print(f"{draft.token_bytes[draft_id]!r:10} {draft.spellings[draft_id]:6} -> {target_token}")

# A distribution loses only the mass of the tokens that the target lacks.
probabilities = np.zeros(len(draft))
probabilities[draft_ids] = 1 / len(draft_ids)
print(f"Mass after projection: {translator.project(probabilities).sum():.2f}")

# A continuation leaves earlier tokens alone, and gets no leading space.
(continuation,) = target.encode_continuations([b"believable"])
print("After 'un':", [target.spellings[target_id] for target_id in continuation])

# A retokenizer revises earlier tokens instead, and says how many it kept.
retokenizer = Retokenizer(target)
for data in (b"That is un", b"believable"):
    unchanged = retokenizer.append(data)
    print([target.spellings[target_id] for target_id in retokenizer.ids], f"({unchanged} kept)")
