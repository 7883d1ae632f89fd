"""A chat, streamed. With prefix caching, each turn prefills only its new tokens."""

import usd

pair = usd.load("HuggingFaceTB/SmolLM2-1.7B-Instruct", "openai-community/gpt2")
messages = []
for question in ("Name three rivers in Europe.", "Which of them is the longest?"):
    messages.append({"role": "user", "content": question})
    print(f"> {question}")
    answer = ""
    for text in pair.stream(messages, max_new_tokens=64):
        print(text, end="", flush=True)
        answer += text
    messages.append({"role": "assistant", "content": answer})
    print()
