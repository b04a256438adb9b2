"""What one client may ask of the server, in size, count and time."""

from dataclasses import dataclass, fields

from pagedcl.engine.options import checked_number

MAX_JSON_ITEMS = 2**18  # strings, arrays and objects in one body
MAX_MESSAGES = 2**15
MAX_STOP_STRINGS = 1024
MAX_STOP_CHARACTERS = 2**18  # of all a request's stop strings
MAX_STOP_TOKENS = 256
MAX_TOOLS = 1024
MAX_BIASES = 2**14  # tokens in `logit_bias`
MAX_LOG_PROBABILITIES = 2**22  # in one answer, with the alternatives
MAX_HELD_BODIES = 64  # of the largest size, while they arrive or wait to be parsed
PORTION = 2**16  # the bytes that a client must send or read within `client_timeout`


@dataclass(frozen=True)
class Limits:
    max_queue: int = 1024  # sequences, running or waiting
    max_body_bytes: int = 4 * 2**20
    max_queue_tokens: int = 2**24  # in the prompts of those sequences
    client_timeout: float = 30  # seconds

    def __post_init__(self) -> None:
        for field in fields(self):
            kind, least = (int, 1) if field.type is int else (float, 0.001)
            checked_number(field.name, getattr(self, field.name), kind, least)
