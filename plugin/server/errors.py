"""Errors in OpenAI's format."""

import logging

_LONGEST_MESSAGE = 500  # a message may quote what the client sent


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message := _shortened(message))
        self.status = status
        kind = "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {
            "error": {
                "message": message,
                "type": "server_error" if status >= 500 else kind,
                "param": param and _shortened(param),
                "code": code,
            }
        }


def queue_full() -> ApiError:
    return ApiError(429, "the server's queue is full; try again later", "queue_full")


def unexpected(error: BaseException) -> ApiError:
    """Log a bug. Its message might quote another client's request, so the client learns only its kind."""
    logging.getLogger("pagedcl.server").error("a request failed", exc_info=error)
    return ApiError(500, f"the server failed with {type(error).__name__}; its log has the details")


def _shortened(text: str) -> str:
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]}...{text[-half:]}"
