"""How a model writes reasoning and tool calls. dialects.toml has the data, and says what each key means."""

import re
import tomllib
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any, NamedTuple

from pagedcl.loading import Tokenizer

Fields = dict[str, dict[str, Any]]  # of a response template


class Reasoning(NamedTuple):
    open: str
    close: str
    then: str


@dataclass(frozen=True)
class Dialect:
    fields: Fields
    call: str
    reasoning: Reasoning | None = None
    answer: str = ""
    between: str | None = None
    not_json: str = ""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Dialect":
        """The dialect of a model with a chat template."""
        known = tomllib.loads(resources.files(__package__).joinpath("dialects.toml").read_text("utf-8"))
        sample = tokenizer.sample_chat()
        data = next(each for each in known.values() if re.search(each.pop("writes"), sample))
        reasoning = Reasoning(*data.pop("reasoning")) if "reasoning" in data else None
        dialect = cls(reasoning=reasoning, **data)
        source = tokenizer.chat_template or ""
        reasons = reasoning and (reasoning.open.strip() in source or reasoning.close in source)
        return dialect if reasons else dialect.without_reasoning()

    def without_reasoning(self) -> "Dialect":
        fields = {name: field for name, field in self.fields.items() if name != "reasoning"}
        return replace(self, reasoning=None, fields=fields)

    @property
    def is_known(self) -> bool:
        """Whether the model has learnt to write calls in this way."""
        return "tool_calls" in self.fields

    @property
    def call_parts(self) -> list[str]:
        """What stands before a constrained call's name, between that and its arguments, and after those."""
        return re.split(r"\$name|\$arguments", self.call)

    @property
    def constrained_fields(self) -> Fields:
        """The fields that read exactly what a grammar lets the model write."""
        before, middle, after = map(re.escape, self.call_parts)
        is_last = self.between is None
        calls = {
            "open_pattern": rf"{before}(?P<name>[\w.-]+){middle}",
            **({"close_pattern": after + (r"\Z" if is_last else "")} if after else {}),
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        }
        fields = self.fields | {"tool_calls": calls}
        if self.reasoning:
            fields["reasoning"] = fields["reasoning"] | {"close": self.reasoning.close + self.reasoning.then}
        return fields
