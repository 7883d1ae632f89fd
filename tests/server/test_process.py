"""`usd serve` as a process."""

import gc
import os
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import psutil
import pytest

import usd
from tests.server.conftest import MESSAGES, make_pair, run_server
from tests.server.test_safety import wait_until
from tests.test_scaling_out import ENVIRONMENT, TORCHRUN
from usd.worker.graphs import cpu_graph_runner


@contextmanager
def start_server_process(launcher, checkpoint_directories):
    arguments = [
        "--target",
        checkpoint_directories["target"],
        "--draft",
        checkpoint_directories["good"],
        "--model-name",
        "tiny",
    ]
    command = [*launcher, "-m", "usd", "serve", *arguments, "--port", "0"]
    environment = os.environ | ENVIRONMENT | {"USD_API_KEY": "a-secret"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (url := re.search(r"http://127.0.0.1:\d+/v1", log)):
                log += (line := process.stderr.readline())
                assert line, log
            yield process, openai.OpenAI(base_url=url[0], api_key="a-secret", max_retries=0)
        finally:
            process.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[sys.executable], TORCHRUN], ids=["one rank", "two ranks"])
def test_sigterm_drains_a_running_request(launcher, checkpoint_directories):
    fields = {"model": "tiny", "messages": MESSAGES, "temperature": 1, "seed": 2, "max_tokens": 150}
    with start_server_process(launcher, checkpoint_directories) as (process, client):
        with pytest.raises(openai.BadRequestError):
            client.chat.completions.create(**fields, logit_bias={"999999": 1})
        cancelled, chunks = (
            client.chat.completions.create(**fields, stream=True) for _ in range(2)
        )
        text = next(chunks).choices[0].delta.content
        cancelled.close()
        process.send_signal(signal.SIGTERM)
        text += "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        log = process.stderr.read()
        assert process.wait(60) == 0 or launcher is TORCHRUN  # torchrun reports the signal itself.
    expected = usd.load(checkpoint_directories["target"]).complete(
        MESSAGES, temperature=1, top_k=0, seed=2, max_new_tokens=150
    )
    assert text == expected.text and "a-secret" not in log and "usd (rank" not in log


@pytest.mark.slow
def test_memory_is_stable_over_2000_requests_with_disconnects_and_invalid_bodies(monkeypatch):
    # Small graph and KV caches are full before the first compared sample.
    monkeypatch.setattr(cpu_graph_runner, "MAX_GRAPHS", 4)
    pair = make_pair(cache_tokens=2048)
    chats = [
        [{"role": "user", "content": f"Question {index} " * (1 + index % 5)}] for index in range(40)
    ]
    options = [{"temperature": index % 2, "seed": index} for index in range(40)]
    expected_texts = [
        pair.complete(chat, max_new_tokens=4, top_k=5, **chat_options).text
        for chat, chat_options in zip(chats, options, strict=True)
    ]

    def send_request(request_index):
        chat_index = random.Random(request_index).randrange(40)
        fields = {"messages": chats[chat_index], "max_tokens": 4, **options[chat_index]}
        if request_index % 10 == 0:
            server.send_request(
                fields | {"stream": request_index % 20 == 0, "max_tokens": 500}
            ).close()
        elif request_index % 10 == 1:
            assert server.get_error(fields | {"n": "many"})[0] == 400
        else:
            response = server.create_chat(**fields, extra_body={"top_k": 5})
            assert response.choices[0].message.content == expected_texts[chat_index]

    memory_samples = []
    with run_server(pair) as server, ThreadPoolExecutor(32) as clients:
        for start in range(0, 2000, 500):
            list(clients.map(send_request, range(start, start + 500)))
            wait_until(lambda: server.get_metrics()["usd_queue_length"] == 0)
            gc.collect()
            memory_samples.append((len(gc.get_objects()), psutil.Process().memory_info().rss))
    assert memory_samples[3][0] - memory_samples[1][0] < memory_samples[1][0] // 50, memory_samples
    assert memory_samples[3][1] - memory_samples[1][1] < memory_samples[1][1] // 20, memory_samples
