"""Authentication and limits on the request body."""

import asyncio
import ipaddress
import secrets
from typing import Any
from urllib.parse import urlsplit

from fastapi import Request
from pydantic_core import from_json

from usd.server.errors import ApiError
from usd.server.openai.protocol import MAX_BODY_BYTES

BODY_TIMEOUT_SECONDS = 60


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def authorize_request(request: Request, api_key: str | None) -> None:
    """Require `api_key`, or if it is None, a loopback Host header, which blocks DNS rebinding."""
    if api_key is not None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        is_equal = secrets.compare_digest(token.encode("latin-1"), api_key.encode())
        if not (is_equal and scheme.lower() == "bearer"):
            raise ApiError(401, "The API key is missing or invalid.", code="invalid_api_key")
    elif not _is_loopback_header(request.headers.get("host", "")):
        raise ApiError(403, "Without an API key, the Host header must be localhost or 127.0.0.1.")


def _is_loopback_header(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


async def read_body(request: Request) -> bytes:
    # Cross-origin JSON requires a CORS preflight, which this server never grants.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise ApiError(415, "The Content-Type must be application/json.")
    size_error = ApiError(413, f"The request body exceeds {MAX_BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise size_error
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise size_error
    except TimeoutError:
        raise ApiError(408, f"The request body timed out after {BODY_TIMEOUT_SECONDS} s.") from None
    return bytes(body)


def parse_json(body: bytes) -> Any:
    try:
        return from_json(body, allow_inf_nan=False)  # Limits the nesting depth to 200.
    except ValueError as error:
        raise ApiError(400, f"The body is not UTF-8 JSON, or is too nested: {error}.") from None
