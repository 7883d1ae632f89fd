"""Tiny models on the host and on the simulated device."""

import copy
import string
import warnings
from contextlib import contextmanager

import usd
from tests.model_factories import make_byte_tokenizer, make_perturbed_copy, make_tiny_model
from tests.simulated.device import DEVICE

TOKENIZER = make_byte_tokenizer(string.ascii_letters + string.digits + "+-")
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 1}


def move_to_device(model):
    return copy.deepcopy(model).to(DEVICE)


def make_pairs(family="llama", config=SMALL, on_device=("target", "drafter"), **options):
    """Return a pair on the host, and the same pair with the `on_device` models on the device."""
    target = make_tiny_model(family, **config)
    drafter = make_perturbed_copy(target)
    device_pair = usd.Pair(
        move_to_device(target) if "target" in on_device else target,
        TOKENIZER,
        move_to_device(drafter) if "drafter" in on_device else drafter,
        **options,
    )
    return usd.Pair(target, TOKENIZER, drafter), device_pair


@contextmanager
def record_warnings():
    """Yield a list, which holds the messages of usd's warnings once the block has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is UserWarning]
