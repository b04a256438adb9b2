"""Text to tokens and back, and the chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pagedcl.errors import InputError, ModelError
from pagedcl.loading.formats.files import read_json, read_text

Messages = Sequence[Mapping[str, Any]]


class Tokenizer:
    """The tokenizer.json of a folder, with the special tokens and the template that lie beside it."""

    def __init__(self, folder: Path) -> None:
        self.codec = _read_codec(folder / "tokenizer.json")
        settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self._special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        template = settings.get("chat_template")
        if (folder / "chat_template.jinja").exists():
            template = read_text(folder / "chat_template.jinja")
        elif isinstance(template, list):
            named = {each.get("name"): each.get("template") for each in template if isinstance(each, dict)}
            template = named.get("default")
        self.chat_template: str | None = template if isinstance(template, str) else None

    @property
    def eos_token_id(self) -> int | None:
        token = self._special_tokens.get("eos_token")
        return self.codec.token_to_id(token) if isinstance(token, str) else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:  # Python keeps bytes that it could not decode as surrogates
            raise InputError(f"the prompt is not valid Unicode at character {error.start}") from error
        return self.codec.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.codec.decode(ids, skip_special_tokens=skip_special_tokens)

    def render_chat(self, messages: Messages) -> str:
        """The conversation as the model expects it, up to where the assistant's answer begins."""
        for message in messages:
            if not all(isinstance(message.get(key), str) for key in ("role", "content")):
                raise InputError("each message needs a 'role' and a 'content', both strings")
            if not re.fullmatch("[a-z_]+", message["role"]):  # a template would pass a slip on to the model
                raise InputError(f"a role is a lower-case word such as 'user', not {message['role']!r}")
        template = self._template
        try:
            return template.render(messages=messages, add_generation_prompt=True, **self._special_tokens)
        except InputError:
            raise
        except Exception as error:  # a template is a program, and can fail as any other can
            raise ModelError(f"the model's chat template failed: {error}") from error

    @cached_property
    def _template(self) -> jinja2.Template:
        if self.chat_template is None:
            raise InputError("the model has no chat template, so a prompt must be text or token ids")
        # Templates come with downloaded models: they get the names that transformers offers, and no others.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False, **how})
        sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        sandbox.globals["raise_exception"] = _refuse_conversation
        try:
            return sandbox.from_string(self.chat_template)
        except jinja2.TemplateError as error:
            raise ModelError(f"the model's chat template is not valid: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse_conversation(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses this conversation: {reason}")


def _read_codec(path: Path) -> Any:
    """A tokenizer that neither pads nor truncates, whatever its file says."""
    content = read_text(path)
    try:
        codec: Any = tokenizers.Tokenizer.from_str(content)
        if hasattr(codec, "compile"):  # from version 1.0
            codec.padding = codec.truncation = None
            return codec.compile()
        codec.no_padding()
        codec.no_truncation()
    except Exception as error:  # before version 1.0, the library raises plain Exceptions
        raise ModelError(f"{path} is not a tokenizer: {error}") from error
    return codec
