import copy

import pytest

from tests.model_factories import GPT2, SMOL, load_tokenizer, make_tiny_model
from usd.core.request import Request
from usd.spec_decode.draft_model.context import DraftContext
from usd.spec_decode.draft_model.prompt_builder import DraftPromptBuilder
from usd.tokenization.chat_template import Chat, parse_chat, try_render_chat
from vocab_maps import get_translator

NO_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + '</s>' }}"
    "{% endfor %}"
)
TURNS = [("user", "Hi.\n\nWho (are) you?"), ("assistant", "A model"), ("user", "")]


def make_chat(*messages):
    return Chat([{"role": role, "content": content} for role, content in messages])


@pytest.mark.parametrize(
    ("template", "messages"),
    [
        (None, TURNS[:1]),
        (None, TURNS),
        (None, [("system", "Be brief."), *TURNS]),
        (NO_SYSTEM, TURNS),
    ],
)
def test_parse_chat_inverts_rendering(template, messages):
    tokenizer = copy.copy(load_tokenizer(SMOL))
    tokenizer.chat_template = template or tokenizer.chat_template
    assert parse_chat(try_render_chat(make_chat(*messages), tokenizer), tokenizer) == make_chat(
        *messages
    )


def test_parse_chat_returns_none_for_other_text():
    tokenizer = load_tokenizer(SMOL)
    assert parse_chat("Once upon a time", tokenizer) is None
    assert parse_chat(try_render_chat(make_chat(*TURNS), tokenizer) + "Sure,", tokenizer) is None


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_negative_placeholders_in_a_prompt_never_reach_the_drafter(name):
    tokenizer, draft_tokenizer = load_tokenizer(SMOL), copy.copy(load_tokenizer(name))
    draft_tokenizer.chat_template = "Q: {{ messages[-1].content }}\nA:"
    translator = None if name == SMOL else get_translator(draft_tokenizer, tokenizer)
    builder = DraftPromptBuilder(
        make_tiny_model(), draft_tokenizer, translator, tokenizer, target_has_encoder=False
    )
    for text in (try_render_chat(make_chat(("user", "A cat")), tokenizer), "A cat"):
        ids = tokenizer(text).input_ids
        ids.insert(-1, -200)
        request = Request(0, ids, ids, rng_key=0, max_new_tokens=1)
        context = DraftContext(
            translator, builder.build_prefix(request), len(draft_tokenizer), window_size=128
        )
        draft_ids = [token for token in context.advance_window(request)[1] if token]
        assert draft_tokenizer.decode(draft_ids) in ("Q: A cat\nA:", "A cat")


@pytest.mark.parametrize("roles", [["system", "user"], ["system", "developer", "user"]])
def test_a_developer_message_is_never_dropped(roles):
    tokenizer = copy.copy(load_tokenizer(SMOL))
    tokenizer.chat_template = (
        f"{{% for m in messages if m.role in {roles} %}}"
        "{{ m.role }}: {{ m.content }} {% endfor %}"
    )
    text = make_chat(("developer", "Be brief."), ("user", "Hi")).render(tokenizer)
    assert text == f"{roles[-2]}: Be brief. user: Hi "
