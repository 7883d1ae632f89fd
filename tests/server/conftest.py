"""Fixtures: the real server on a free loopback port, and the official OpenAI client."""

import http.client
import json
import threading
from contextlib import contextmanager

import openai
import pytest
from openai.types import ErrorObject
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

import usd
from tests import model_factories
from usd.server.launcher import Server, bind_socket, get_base_url

EOS_TOKEN_ID = 2
MESSAGES = [{"role": "user", "content": "Hi"}]
CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>' if think }}{% endif %}"
)
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}


class ScriptedPair(usd.Pair):
    """Records the last prompt. If `script` is set, the next request generates it, then EOS."""

    script = last_prompt = None

    def create_input_processor(self, prompts, **options):
        if (script := self.script) is not None:
            self.script = None
            token_ids = iter(self.tokenizer.encode(script, add_special_tokens=False))
            options["prefix_allowed_tokens_fn"] = lambda *_: [next(token_ids, EOS_TOKEN_ID)]
        self.last_prompt = prompts[-1]
        return super().create_input_processor(prompts, **options)


def make_pair(native=False, family="llama", **options):
    """Return a tiny pair. With `native`, the target has its own tool-call and reasoning format."""
    tokenizer = AutoTokenizer.from_pretrained(model_factories.SMOL)
    if native:
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
    model = model_factories.make_tiny_model_for(tokenizer, family=family)
    model.generation_config.eos_token_id = EOS_TOKEN_ID
    return ScriptedPair(
        model, tokenizer, model_factories.make_perturbed_copy(model, 0.01), **options
    )


class ServerClient:
    def __init__(self, pair, listener, api_key):
        self.pair, self.port = pair, listener.getsockname()[1]
        self.client = openai.OpenAI(
            base_url=get_base_url(listener), api_key=api_key or "-", max_retries=0
        )

    def create_chat(self, messages=MESSAGES, script=None, **fields):
        self.pair.script = script
        return self.client.chat.completions.create(model="tiny", messages=messages, **fields)

    def send_request(self, body, path="/v1/chat/completions", method="POST", **headers):
        """Send the request and return the connection, without reading the response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, path, data, {"Content-Type": "application/json"} | headers)
        return connection

    def get_error(self, *args, **headers):
        response = self.send_request(*args, **headers).getresponse()
        return response.status, ErrorObject.model_validate(
            json.load(response)["error"], strict=True
        )

    def get_metrics(self):
        text = self.send_request(None, "/metrics", "GET").getresponse().read().decode()
        samples = (
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        )
        return {
            " ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples
        }


@contextmanager
def run_server(pair, api_key=None):
    listener = bind_socket("127.0.0.1", 0, api_key)
    server = Server(pair, listener, name="tiny", api_key=api_key)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield ServerClient(pair, listener, api_key)
    finally:
        server.stop()
        server.stop()
        thread.join()


@pytest.fixture(scope="module")
def server():
    with run_server(make_pair()) as client:
        yield client


@pytest.fixture(scope="module")
def native_server():
    with run_server(make_pair(native=True)) as client:
        yield client


def validate_response(response):
    """Return `response` after validating it, which the OpenAI client does not do."""
    type(response).model_validate(response.to_dict(), strict=True)
    return response
