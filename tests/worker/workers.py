"""Access to the worker of a model under test."""

from usd.worker.layer_replacement import CompilationConfig
from usd.worker.worker_cache import get_worker


def get_target_worker(model, inplace=False):
    return get_worker(model, "target", CompilationConfig(), inplace=inplace)


def get_packed_forward(model):
    return get_target_worker(model).capabilities.packed_forward
