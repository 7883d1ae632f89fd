"""Errors in the OpenAI response format."""

import logging
import traceback
from typing import Any

from pydantic import ValidationError

logger = logging.getLogger("usd.server")


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        error_type = "server_error" if status >= 500 else "invalid_request_error"
        error = {"message": message, "type": error_type, "param": param, "code": code}
        self.body: dict[str, Any] = {"error": error}


class FieldError(ApiError):
    """A 400 error for the request field at the dotted `path`."""

    def __init__(self, path: str, reason: str, code: str | None = None) -> None:
        super().__init__(400, f"{path}: {reason}", param=path.partition(".")[0], code=code)


def convert_validation_error(error: ValidationError) -> FieldError:
    """Return the first invalid field's error. For a union, use the member that matched deepest."""
    details = error.errors(include_input=False)
    field_details = [detail for detail in details if detail["loc"][:1] == details[0]["loc"][:1]]
    deepest = max(field_details, key=lambda detail: len(detail["loc"]))
    path = ".".join(str(part) for part in deepest["loc"] if not str(part).endswith("]")) or "body"
    is_unknown = deepest["type"] == "extra_forbidden"
    reason = "usd does not support this field" if is_unknown else deepest["msg"]
    return FieldError(path, f"{reason}.")


def log_internal_error(error: BaseException) -> ApiError:
    """Return a 500 error. Log the type and traceback, not the message: it may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s\n%s", type(error).__name__, frames)
    return ApiError(500, f"The server failed with {type(error).__name__}.")
