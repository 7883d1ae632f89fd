"""A self-contained HTML page with each engine step's draft tree and its accepted path."""

from collections.abc import Sequence
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from usd.api.output_processor import Progress
from usd.core.draft_tree import ROOT, DraftSource
from usd.tools.prompts.text import escape_token
from vocab_maps import Vocabulary


def get_source_name(source: DraftSource) -> str:
    """Return the label of `source`. Lookup has precedence, since it needs no drafter."""
    if DraftSource.GRAMMAR in source:
        return "target"  # The grammar allowed no other token.
    if DraftSource.LOOKUP in source:
        return "lookup"
    return "drafter" if DraftSource.DRAFTER in source else "target"


def trace_page(rounds: Sequence[Progress], tokenizer: Any) -> str:
    token_bytes = Vocabulary.from_tokenizer(tokenizer).token_bytes

    def render_token(token: int, classes: str) -> str:
        data = token_bytes[token] if token < len(token_bytes) else None
        text = data.decode(errors="backslashreplace") if data else tokenizer.decode([token])
        label = escape(escape_token(text))
        return f'<span class="chip {classes}" title="id {token}">{label}</span>'

    def render_subtree(progress: Progress, parent: int) -> str:
        step, items = progress.step, []
        tree, accepted = step.tree, step.accepted
        for node in (node for node in range(len(tree)) if tree.parents[node] == parent):
            state = "accepted" if node in accepted else "rejected"
            classes = f"{get_source_name(tree.sources[node])} {state}"
            items.append(render_token(tree.tokens[node], classes) + render_subtree(progress, node))
        if parent == [ROOT, *accepted][-1] and len(step.tokens) > len(accepted):
            items.insert(0, render_token(step.tokens[-1], "target accepted"))
        return f"<ul>{''.join(f'<li>{item}</li>' for item in items)}</ul>" if items else ""

    text = "".join(
        f'<a class="{get_source_name(source)}" href="#pass-{number}">{escape(piece)}</a>'
        for number, progress in enumerate(rounds, start=1)
        for piece, source in progress.pieces
    )
    passes = "\n".join(
        f'<section id="pass-{number}"><h3>Pass {number}<small>{len(progress.step.accepted)} of '
        f"{len(progress.step.tree)} drafted</small></h3>{render_subtree(progress, ROOT)}</section>"
        for number, progress in enumerate(rounds, start=1)
    )
    token_count = sum(len(progress.step.tokens) for progress in rounds)
    template = Template((files("usd.tools") / "trace.html").read_text(encoding="utf-8"))
    return template.substitute(text=text, passes=passes, tokens=token_count, count=len(rounds))
