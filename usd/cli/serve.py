"""`usd serve`: an OpenAI-compatible HTTP server."""

import signal
from collections.abc import Callable
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from usd.cli.display import is_distributed, is_main_process, print_text
from usd.cli.options import Draft, ModelArgs

REQUIRED_PACKAGES = ("fastapi", "uvicorn", "prometheus_client", "llguidance")


def serve(
    model_args: ModelArgs,
    draft: Draft = None,
    host: Annotated[str, Option(help="Non-loopback requires an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="USD_API_KEY", help="The bearer token that clients must send.")
    ] = None,
    model_name: Annotated[str | None, Option(help="Served model name. Default: --target.")] = None,
) -> None:
    """Serve the OpenAI chat completions and completions APIs."""
    if missing := [name for name in REQUIRED_PACKAGES if not find_spec(name)]:
        raise ValueError(f"The `serve` extra is required: pip install {' '.join(missing)}")
    if api_key is not None and not (api_key and api_key == api_key.strip()):
        raise ValueError("The API key is empty, or has leading or trailing whitespace.")
    from usd.server.engine_client import EngineClient
    from usd.server.launcher import Server, bind_socket, get_base_url

    # Bind first, so that an unavailable port fails before the models load.
    listener = bind_socket(host, port, api_key) if is_main_process() else None
    pair = model_args.load_pair(draft, tensor_parallel=is_distributed())
    if listener is None:
        _set_signal_handler(lambda: None)  # Rank 0 broadcasts the stop command after draining.
        return EngineClient(pair).run()
    model_name = model_name or model_args.target
    server = Server(pair, listener, name=model_name, api_key=api_key)
    _set_signal_handler(server.stop)
    print_text(f"Serving {model_name} at {get_base_url(listener)}", stderr=True)
    server.run()


def _set_signal_handler(handler: Callable[[], None]) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: handler())
