"""The listening socket and the uvicorn lifecycle."""

import socket
import threading

import uvicorn

from usd.api.pair import Pair
from usd.server.api_server import create_app
from usd.server.auth import is_loopback
from usd.server.engine_client import EngineClient

SHUTDOWN_TIMEOUT_SECONDS = 25  # For running requests. torchrun and Kubernetes send SIGKILL at 30.


def bind_socket(host: str, port: int, api_key: str | None) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if api_key is None and not is_loopback(str(address[0])):
            raise ValueError(f"Non-loopback host {host} needs a key: set USD_API_KEY or --api-key.")
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise OSError(f"Cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Stream chunks are small.
    return listener


def get_base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class Server:
    def __init__(self, pair: Pair, listener: socket.socket, name: str, api_key: str | None) -> None:
        self._engine, self._listener = EngineClient(pair), listener
        config = uvicorn.Config(
            create_app(pair, self._engine, model_name=name, api_key=api_key),
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)

    def run(self) -> None:
        """Serve until `stop`. Call from the model-loading thread, which owns torch's threads."""
        http_thread = threading.Thread(target=self._serve_http)
        http_thread.start()
        try:
            self._engine.run()
        finally:
            self._uvicorn.should_exit = self._uvicorn.force_exit = True
            http_thread.join()

    def stop(self) -> None:
        """Stop accepting requests and drain the running ones. A second call aborts them."""
        self._uvicorn.force_exit, self._uvicorn.should_exit = self._uvicorn.should_exit, True
        if self._uvicorn.force_exit:  # Even then, uvicorn waits for open connections.
            for connection in list(self._uvicorn.server_state.connections):
                connection.loop.call_soon_threadsafe(connection.transport.abort)

    def _serve_http(self) -> None:
        try:
            self._uvicorn.run([self._listener])
        finally:
            self._engine.stop()
