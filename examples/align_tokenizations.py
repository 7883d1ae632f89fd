"""Line up two tokenizations of one text, as distilling across tokenizers needs."""

from transformers import AutoTokenizer

from vocab_maps import align

teacher = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
student = AutoTokenizer.from_pretrained("google-t5/t5-small")
text = "In 1999, the café was unbelievably busy."

# Where a group starts, both models have read the same text, so their predictions can be compared.
for group in align(text, teacher, student):
    tokens = teacher.convert_ids_to_tokens(group.a_ids), student.convert_ids_to_tokens(group.b_ids)
    print(f"{text[group.start : group.end]!r:16}", *tokens)
