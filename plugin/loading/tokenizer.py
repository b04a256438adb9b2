"""Text and conversations to tokens, and tokens to text."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from pagedcl.errors import InputError
from pagedcl.loading.chat_encoder import ChatEncoder, require_unicode, sample_text
from pagedcl.loading.chat_template import ChatTemplate, Messages, Variables
from pagedcl.loading.formats.codec import Codec
from pagedcl.loading.formats.tokenizer_config import TokenizerConfig, read_chat_template
from pagedcl.loading.vision import refuse_media


class Tokenizer:
    """The tokenizer.json of a folder, with the settings and the template that lie beside it."""

    def __init__(self, folder: Path) -> None:
        self._config = TokenizerConfig.read(folder)
        self._codec = Codec(folder / "tokenizer.json", self._config)
        self.codec = self._codec.tokenizer
        # None if the model has none. An empty one is a fault, and no reason to take messages for plain text.
        self.chat_template = read_chat_template(folder, self._config)
        self.settings = self._config.settings  # of tokenizer_config.json
        self._chat_encoders: dict[bool, ChatEncoder] = {}  # by whether the conversation has tools

    @property
    def added_tokens(self) -> dict[str, int]:
        """The tokens that are matched whole, special or not."""
        return {text: self.codec.token_to_id(text) for text in self._codec.added_tokens}

    @property
    def eos_token_id(self) -> int | None:
        token = self._config.named.get("eos_token")
        return None if token is None else self.codec.token_to_id(token.content)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        require_unicode(text)
        return self._codec.encode(text, add_special_tokens)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.codec.decode(ids, skip_special_tokens=skip_special_tokens)

    def render_chat(self, messages: Messages, variables: Variables | None = None) -> str:
        """The conversation as the model expects it, up to where the assistant's answer begins."""
        _check(messages)
        return self._template.render(messages, variables)

    def encode_chat(self, messages: Messages, variables: Variables | None = None) -> list[int]:
        """The ids of `render_chat`'s text, except that a special token in the arguments is ordinary text."""
        _check(messages)
        variables = variables or {}
        tools = "tools" in variables or any(
            each.get("tool_calls") or each["role"] == "tool" for each in messages
        )
        if tools not in self._chat_encoders:
            special = [token.content for token in self._config.extra]
            self._chat_encoders[tools] = ChatEncoder(self._codec, self._template, special, tools)
        try:
            return self._chat_encoders[tools].encode(messages, variables)
        except RecursionError as error:
            raise InputError("a message is nested too deeply") from error

    def sample_chat(self) -> str:
        """What the template writes for a conversation in which a tool named "probe" is called."""
        return sample_text(self._template, True) or sample_text(self._template, False)

    @cached_property
    def _template(self) -> ChatTemplate:
        if self.chat_template is None:
            raise InputError("the model has no chat template, so a prompt must be text or token ids")
        return ChatTemplate(
            self.chat_template, {name: each.content for name, each in self._config.named.items()}
        )


def _check(messages: Messages) -> None:
    for message in messages:
        refuse_media(message.get("content"))
        if not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise InputError("each message needs a 'role' and a 'content', both strings")
        if not re.fullmatch("[a-z_]+", message["role"]):  # a template would pass a slip on to the model
            raise InputError(f"a role is a lower-case word such as 'user', not {message['role']!r}")
