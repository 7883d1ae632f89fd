"""Builds the drafter's prompt, for each combination of decoder-only and encoder-decoder models."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from usd.core.request import Request
from usd.models.length_limits import LengthLimits
from usd.models.signatures import accepts_keyword
from usd.spec_decode.draft_model.context import DraftPrefix, ids_to_bytes
from usd.tokenization.chat_template import get_prefix_token_ids, parse_chat, try_render_chat
from vocab_maps import Translator

MAX_SOURCE_LENGTH = 512


@dataclass(frozen=True)
class DraftPromptBuilder:
    model: Any
    tokenizer: Any  # May be None if `translator` is.
    translator: Translator | None  # None if the vocabularies are equal.
    target_tokenizer: Any
    target_has_encoder: bool

    @property
    def has_encoder(self) -> bool:
        return self.model.config.is_encoder_decoder

    @property
    def shares_encoder(self) -> bool:
        """Whether the drafter is a decoder that attends to the target's encoder output."""
        needs_encoder = self.target_has_encoder and not self.has_encoder
        return needs_encoder and accepts_keyword(self.model, "encoder_outputs")

    def build_prefix(self, request: Request) -> DraftPrefix:
        if self.has_encoder or self.shares_encoder:
            if self.translator is None and self.target_has_encoder:
                return DraftPrefix()
            config = self.model.generation_config
            start_ids = [config.decoder_start_token_id, config.forced_bos_token_id]
            start = 0 if self.target_has_encoder else request.prompt_length
            return DraftPrefix(start, [token for token in start_ids if token is not None])
        if rendered := self._render_chat(request):
            if self.translator is None:
                ids = self.tokenizer(rendered, add_special_tokens=False, verbose=False).input_ids
                return DraftPrefix(request.prompt_length, ids)
            return DraftPrefix(request.prompt_length, text=rendered)
        if self.translator is None:
            return DraftPrefix(ids=request.metadata.source_ids)
        source = _decode_target_ids(self.translator, request.metadata.source_ids)
        text = f"{source}\n\n" if source else ""
        return DraftPrefix(ids=get_prefix_token_ids(self.tokenizer), text=text)

    @torch.no_grad()
    def build_encoder_inputs(self, request: Request) -> dict[str, Any]:
        """Return the `encoder_outputs` argument of the drafter's forward pass, if it takes one."""
        features, states = request.metadata.encoder_input, request.metadata.encoder_output
        device = self.model.device
        if self.shares_encoder and states is not None:
            return {"encoder_outputs": BaseModelOutput(states.to(device, self.model.dtype))}
        if not self.has_encoder:
            return {}
        if (input_name := self.model.main_input_name) == "input_ids":
            source = torch.tensor([self._build_source_ids(request)], device=device)
        elif features is not None and features.is_floating_point():
            source = features.to(device, self.model.dtype)
        else:
            raise ValueError(f"The drafter requires {input_name}, and the target was given none.")
        return {"encoder_outputs": self.model.get_encoder()(source, return_dict=True)}

    def _build_source_ids(self, request: Request) -> list[int]:
        prompt_ids = request.token_ids[: request.prompt_length]
        ids = request.metadata.source_ids if self.target_has_encoder else prompt_ids
        if self.translator is not None:
            ids = self.tokenizer(_decode_target_ids(self.translator, ids), verbose=False).input_ids
        max_length = min(LengthLimits.from_model(self.model).max_model_len, MAX_SOURCE_LENGTH)
        ids = [token for token in ids if token < self.model.config.vocab_size] or [0]
        # A source starts with its task, whereas a continuation depends on the prompt's end.
        return ids[:max_length] if self.target_has_encoder else ids[-max_length:]

    def _render_chat(self, request: Request) -> str | None:
        """Return the chat in the drafter's template. A prompt given as ids is parsed first."""
        template, chat = getattr(self.tokenizer, "chat_template", None), request.metadata.chat
        target_template = getattr(self.target_tokenizer, "chat_template", None)
        if not template or (self.translator is None and template == target_template):
            return None
        if chat is None and target_template and not self.target_has_encoder:
            # Some models use a negative id as an image placeholder, which no tokenizer decodes.
            ids = [token for token in request.token_ids[: request.prompt_length] if token >= 0]
            chat = parse_chat(self.target_tokenizer.decode(ids), self.target_tokenizer)
        # The target's prompt gives better drafts than a template that omits the tools.
        if chat is None or chat.drops_tools(self.tokenizer):
            return None
        return try_render_chat(chat, self.tokenizer)


def _decode_target_ids(translator: Translator, target_ids: list[int]) -> str:
    return ids_to_bytes(translator.target.token_bytes, target_ids).decode(errors="replace")
