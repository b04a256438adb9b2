"""Text and conversations to tokens, and tokens to text."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from pagedcl.errors import InputError
from pagedcl.loading.chat_encoder import ChatEncoder, require_unicode
from pagedcl.loading.chat_template import ChatTemplate, Messages
from pagedcl.loading.formats.codec import Codec
from pagedcl.loading.formats.tokenizer_config import TokenizerConfig, read_chat_template
from pagedcl.loading.vision import refuse_media


class Tokenizer:
    """The tokenizer.json of a folder, with the settings and the template that lie beside it."""

    def __init__(self, folder: Path) -> None:
        self._config = TokenizerConfig.read(folder)
        self._codec = Codec(folder / "tokenizer.json", self._config)
        self.codec = self._codec.compiled
        # None if the model has none. An empty one is a fault, and no reason to take messages for plain text.
        self.chat_template = read_chat_template(folder, self._config)

    @property
    def eos_token_id(self) -> int | None:
        token = self._config.named.get("eos_token")
        return None if token is None else self.codec.token_to_id(token.content)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        require_unicode(text)
        return self._codec.encode(text, add_special_tokens)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.codec.decode(ids, skip_special_tokens=skip_special_tokens)

    def render_chat(self, messages: Messages) -> str:
        """The conversation as the model expects it, up to where the assistant's answer begins."""
        _check(messages)
        return self._template.render(messages)

    def encode_chat(self, messages: Messages) -> list[int]:
        """The ids of `render_chat`'s text, except that a special token inside a message is ordinary text."""
        _check(messages)
        try:
            return self._chat_encoder.encode(messages)
        except RecursionError as error:
            raise InputError("a message is nested too deeply") from error

    @cached_property
    def _template(self) -> ChatTemplate:
        if self.chat_template is None:
            raise InputError("the model has no chat template, so a prompt must be text or token ids")
        return ChatTemplate(
            self.chat_template, {name: each.content for name, each in self._config.named.items()}
        )

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self._codec, self._template, [token.content for token in self._config.extra])


def _check(messages: Messages) -> None:
    for message in messages:
        refuse_media(message.get("content"))
        if not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise InputError("each message needs a 'role' and a 'content', both strings")
        if not re.fullmatch("[a-z_]+", message["role"]):  # a template would pass a slip on to the model
            raise InputError(f"a role is a lower-case word such as 'user', not {message['role']!r}")
