"""Errors in OpenAI's format."""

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


def _shortened(text: str) -> str:
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]}...{text[-half:]}"
