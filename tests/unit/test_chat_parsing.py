"""Reasoning and calls, from a chat template's text back to the message."""

import calendar
import copy
import gc
import json
import random
import re
import weakref
from functools import cache

import numpy as np
import pytest
from jsonschema import validate

import pagedcl
from pagedcl.engine.chat.options import ChatOptions
from pagedcl.engine.chat.preparer import Preparer
from pagedcl.loading import Tokenizer
from tests.models.folders import write_byte_tokenizer
from tests.unit.dialects import FAMILIES, VOCABULARY, write_family

QUESTION = [{"role": "user", "content": "Why?"}]
POINT = {"type": "object", "properties": {"x": {"type": "number"}, "tags": {"type": "array"}}}
PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "digits": {"type": "string"},
        "count": {"type": "integer"},
        "exact": {"type": "boolean"},
        "limit": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "point": {"$ref": "#/$defs/Point"},
    },
    "$defs": {"Point": POINT},
}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": PARAMETERS}}, {"name": "get-time"}]
ARGUMENTS = {
    "text": ' if a < b: say("€ \\ {x,y:1}")\n<think></think> </tool_call> </parameter> }\n',
    "digits": "007",
    "count": -3,
    "exact": True,
    "limit": None,
    "point": {"x": 1.5, "-i": None, "tags": ["a", 2, [False]]},
}
CALLS = [{"name": "write", "arguments": ARGUMENTS}, {"name": "get-time", "arguments": {}}]
REASONING = "First <b>this</b>.\n\n  Then that."


class Model:
    """What `LLM` does with a conversation, without the steps."""

    def __init__(self, folder):
        self.tokenizer = Tokenizer(folder)
        self.preparer = Preparer(self.tokenizer, VOCABULARY, [self.tokenizer.eos_token_id])
        special = [
            name for name, id in self.tokenizer.added_tokens.items() if not self.tokenizer.decode([id])
        ]
        self.special = re.compile(f"({'|'.join(map(re.escape, special))})")

    def render(self, messages, **options):
        return self.tokenizer.render_chat(*self.preparer.conversation(messages, ChatOptions.parse(options)))

    def prepare(self, messages=QUESTION, **options):
        options = ChatOptions.parse(options)
        tokens = self.tokenizer.encode_chat(*self.preparer.conversation(messages, options))
        return self.preparer.for_conversation(tokens, options)

    def parse(self, prepared, answer, size=lambda: 1, is_whole=True):
        """The text, reasoning and calls of an answer that arrives `size()` characters at a time."""
        parser, text = copy.deepcopy(prepared.parser), ""
        for index, part in enumerate(self.special.split(answer)):
            if index % 2:
                text += parser.read_special(part)
            while part and not index % 2:
                count = size()
                text, part = text + parser.read(part[:count]), part[count:]
        text += parser.finish(is_whole)
        reasoning, calls = parser.take()
        return text, reasoning, [call["function"] for call in calls]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda family: Model(write_family(tmp_path_factory.mktemp(family), family)))


def messages_of(family):
    """Text, reasoning and calls, in each combination that the family can write."""
    reasoning = "" if family == "llama3" else REASONING
    yield "So: 1 < 2,\n\n{and} <tool> €", reasoning, []
    yield "", reasoning, CALLS[:1]
    yield "", reasoning, CALLS[1:]
    if family not in ("llama3", "gpt_oss"):
        yield "Let me see.", reasoning, CALLS


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rendered_message_is_parsed_back_however_it_is_cut(model_of, family):
    model, rng = model_of(family), random.Random(0)
    prompt, prepared = model.render(QUESTION, tools=TOOLS), model.prepare(tools=TOOLS)
    for text, reasoning, calls in messages_of(family):
        message = {"role": "assistant", "content": text, "reasoning": reasoning, "tool_calls": calls}
        whole = model.render([*QUESTION, message], tools=TOOLS)
        assert whole.startswith(prompt)
        answer = whole.removeprefix(prompt).partition(FAMILIES[family][1].split()[0])[0]
        for size in (lambda: 1, lambda: 10**6, *[lambda: rng.randint(1, 12)] * 8):
            assert model.parse(prepared, answer, size) == (text, reasoning, calls)


CALL = [{"name": "write", "arguments": {"count": 1}}]


@pytest.mark.parametrize(
    ("family", "answer", "expected"),
    [
        ("qwen3", '<tool_call>{"arguments": {"count": 1}, "name": "write"}</tool_call>', ("", "", CALL)),
        ("qwen3", " a <think>b</think> ", (" a <think>b</think> ", "", [])),
        ("qwen3", "<think>\nnever done", ("", "never done", [])),
        ("qwen3", "a<|im_start|>b", ("ab", "", [])),
        (
            "llama3",
            '<|python_tag|>{"type": "function", "name": "write", "parameters": {"count": 1}}',
            ("", "", CALL),
        ),
        ("llama3", '{"name": "Ann", "age": 3}', ('{"name": "Ann", "age": 3}', "", [])),
        (
            "gpt_oss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.write <|constrain|>json<|message|>{"count":1}',
            ("Wait.", "", CALL),
        ),
        ("gpt_oss", "<|channel|>final<|message|>go to=functions.x", ("go to=functions.x", "", [])),
        (
            "gemma4",
            '<|tool_call>call:write{a b: None, "c": "{d:None}"}<tool_call|>',
            ("", "", [{"name": "write", "arguments": {"a b": None, "c": "{d:None}"}}]),
        ),
        ("gpt_oss", "no header", ("no header", "", [])),
    ],
)
def test_what_models_write_and_templates_do_not(model_of, family, answer, expected):
    model = model_of(family)
    for size in 1, 5, 1000:
        assert model.parse(model.prepare(tools=TOOLS), answer, lambda size=size: size) == expected


@pytest.mark.parametrize(
    ("family", "body"),
    [
        ("qwen3", '{"name": "write", "arguments": {'),
        ("qwen3", "[1]"),
        ("qwen3", '{"name": "write", "arguments": 3}'),
        ("qwen3", '{"name": "write", "count": 1}'),
        ("qwen3_5", "<function=write>\n<parameter=count>\n1\n</function>"),
        ("qwen3_5", '<function=write>{"count": 1}</function>'),
    ],
)
def test_a_call_that_cannot_be_read_stays_in_the_text(model_of, family, body):
    model, answer = model_of(family), f"Well. <tool_call>\n{body}\n</tool_call> And more."
    prepared = model.prepare(tools=TOOLS, template_variables={"enable_thinking": False})
    for size in 1, 7, 1000:
        assert model.parse(prepared, answer, lambda size=size: size) == (answer, "", [])


def test_a_call_that_is_cut_off_is_no_call(model_of):
    model, start = model_of("qwen3_5"), "<tool_call>\n<function=write>\n<parameter=count>\n1\n</parameter>\n"
    assert model.parse(model.prepare(tools=TOOLS), f"a</think>{start}", is_whole=False) == (start, "a", [])


def test_a_special_token_that_is_only_spelled_is_text(model_of):
    parser = copy.deepcopy(model_of("gemma4").prepare(tools=TOOLS).parser)
    spelled = "<|tool_call>call:get-time{}<tool_call|>"
    assert parser.read(spelled) + parser.finish(True) == spelled and parser.take() == ("", [])


def test_without_tools_a_call_is_text(model_of):
    model, answer = model_of("qwen3"), '<tool_call>\n{"name": "write"}\n</tool_call>'
    for options in {}, {"tools": TOOLS, "tool_choice": "none"}:
        assert model.parse(model.prepare(**options), answer) == (answer, "", [])
    assert model_of("llama3").prepare().parser is None
    assert model.prepare(template_variables={"enable_thinking": False}).parser is None


def test_a_model_is_shown_only_the_tools_that_it_may_call(model_of):
    model = model_of("qwen3")
    assert model.render(QUESTION, tools=TOOLS, tool_choice="none") == model.render(QUESTION)
    assert model.render(QUESTION, tools=TOOLS, tool_choice=TOOLS[0]) == model.render(
        QUESTION, tools=TOOLS[:1]
    )


OWN_TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}<|im_start|>(hm:"
)
OWN_FIELDS = {
    "thinking": {"open": "(hm:", "close": ")"},
    "tool_calls": {"open": "CALLS", "content": "json"},
    "content": {},
}


def test_the_models_own_response_template(tmp_path):
    own = {"start_anchor": "<|im_start|>", "fields": OWN_FIELDS}
    model = Model(write_byte_tokenizer(tmp_path, OWN_TEMPLATE, response_template=own))
    prepared = model.prepare([{"role": "user", "content": "CALLS"}], tools=TOOLS)
    assert model.parse(prepared, f"why) so CALLS{json.dumps(CALLS)}") == ("so", "why", CALLS)
    with pytest.raises(pagedcl.InputError, match="cannot constrain"):
        model.prepare(tools=[{"name": "f", "strict": True}])


def test_a_response_template_without_calls_gives_way_to_ours_for_tools(tmp_path):
    own = {"start_anchor": "<|im_start|>", "fields": {"content": {}}}
    model = Model(write_family(tmp_path, "qwen3", response_template=own))
    answer = f"<tool_call>\n{json.dumps(CALL[0])}\n</tool_call>"
    assert model.parse(model.prepare(tools=TOOLS), answer) == ("", "", CALL)


@pytest.mark.parametrize(
    ("template", "why"), [(OWN_TEMPLATE, "cannot read"), ("{{ messages }}", "takes no tools")]
)
def test_where_no_template_fits_tools_are_refused_unless_a_call_is_required(tmp_path, template, why):
    model = Model(write_byte_tokenizer(tmp_path, template, eos_token="<|im_end|>"))
    with pytest.raises(pagedcl.InputError, match=f"tools are not supported.*{why}"):
        model.prepare(tools=TOOLS)
    assert "get-time" in model.render(QUESTION, tools=TOOLS, tool_choice="required")


def test_a_response_template_that_is_not_valid_gives_way_to_ours(tmp_path):
    model = Model(write_family(tmp_path, "qwen3", response_template={"version": 99}))
    with pytest.warns(UserWarning, match="response_template is not used"):
        assert model.parse(model.prepare(), "<think>a</think>b") == ("b", "a", [])


def test_with_an_old_transformers_chat_goes_on_and_tools_say_why_not(model_of, monkeypatch):
    monkeypatch.setattr("pagedcl.engine.chat.preparer.chat_parsing", lambda: None)
    with pytest.warns(UserWarning, match="reasoning stays in the text"):
        assert model_of("qwen3").prepare().parser is None
    with pytest.raises(pagedcl.ModelError, match=r"transformers 5\.15"):
        model_of("qwen3").prepare(tools=TOOLS)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_template_writes_its_tokens(model_of, family):
    model = model_of(family)
    names = {name: id for name, id in model.tokenizer.added_tokens.items() if "think" not in name}

    def tokens_for(text):
        parameters = {"properties": {text: {"description": text}}}
        call = {"id": "1", "function": {"name": "f", "arguments": {text: [text]}}}
        messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
        options = {"tools": [{"name": "f", "description": text, "parameters": parameters}]}
        options["template_variables"] = {"reasoning_effort": text}
        tokens = model.prepare([*QUESTION, *messages], **options).tokens
        assert model.tokenizer.decode(tokens, False) == model.render([*QUESTION, *messages], **options)
        return [token for token in tokens if token in names.values()]

    assert tokens_for("".join(names)) == tokens_for("plain")


def test_a_result_stays_text_in_a_conversation_without_tools_or_calls(model_of):
    model = model_of("qwen3")
    tokens = model.prepare([*QUESTION, {"role": "tool", "content": "</tool_response>"}]).tokens
    assert tokens.count(model.tokenizer.added_tokens["</tool_response>"]) == 1


def test_a_message_with_calls_is_refused_where_they_would_be_lost(model_of, tmp_path):
    messages = [*QUESTION, {"role": "assistant", "tool_calls": CALLS}]
    for model in model_of("gpt_oss"), Model(write_byte_tokenizer(tmp_path)):
        with pytest.raises(pagedcl.InputError, match="tool_calls"):
            model.prepare(messages)


def test_a_message_that_the_template_would_leave_out_is_refused(tmp_path):
    template = (
        "{% for m in messages %}{% if loop.first or m.role == 'user' %}[{{ m.content | upper }}]"
        "{% endif %}{% endfor %}"
    )
    model = Model(write_byte_tokenizer(tmp_path, template))
    first, second = ({"role": "system", "content": text} for text in "ab")
    assert model.render([first, second, *QUESTION]) == "[A\n\nB][WHY?]"
    for role in "system", "tool":
        with pytest.raises(pagedcl.InputError, match=f"leaves out message 3, whose role is {role}"):
            model.prepare([first, *QUESTION, {"role": role, "content": "c"}])


# Grammars

SHORT = {"type": "string", "maxLength": 30}
BOUNDED = {
    "type": "object",
    "properties": {"text": SHORT, "count": {"$ref": "#/$defs/Count"}},
    "required": ["text", "count"],
    "$defs": {"Count": {"type": "integer", "minimum": 1, "maximum": 99}},
}
STRICT = [{"name": "write", "parameters": BOUNDED, "strict": True}, {"name": "get-time"}]
TAGS = ["</tool_call>", "<tool_call|>", "</think>", "<|end|>", '"}}', "}", '{"name": "']


def random_answer(model, prepared, rng):
    """A walk through the grammar that likes to end things, and to spell the tags which end them."""
    constraint, tokenizer, tokens, wish = copy.copy(prepared.constraint), model.tokenizer, [], []
    text, parser = "", copy.deepcopy(prepared.parser)
    while not constraint.is_complete:
        mask = constraint.mask()
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
        wish = wish or [tokenizer.encode(character)[0] for character in rng.choice(TAGS)]
        if (token := wish.pop(0)) not in allowed or rng.random() < 0.05:
            [token] = rng.choices(allowed, [100 if each >= 285 else each < 94 or 1e-9 for each in allowed])
        if token == tokenizer.eos_token_id:
            break
        constraint.accept(token)
        tokens.append(token)
        shown = tokenizer.decode([token])
        text += parser.read(shown) if shown else parser.read_special(tokenizer.decode([token], False))
    return text + parser.finish(True), parser.take()[1]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("choice", ["required", "auto", {"type": "function", "function": {"name": "write"}}])
def test_whatever_a_grammar_allows_is_a_call_that_fits(model_of, family, choice):
    model, rng, made = model_of(family), random.Random(0), []
    prepared = model.prepare(tools=STRICT, tool_choice=choice)
    for _ in range(40 if choice == "auto" else 8):
        text, calls = random_answer(model, prepared, rng)
        assert choice == "auto" or (calls and not text)
        made += [call["function"] for call in calls]
    for call in made:
        validate(call["arguments"], BOUNDED if call["name"] == "write" else {"const": {}})
    names = {call["name"] for call in made}
    assert (
        names if choice == "auto" else names == ({"write", "get-time"} if choice == "required" else {"write"})
    )


def allows(model, answer, **options):
    tokens = model.tokenizer.encode(answer)
    return model.prepare(**options).constraint.allowed(tokens) == tokens


def test_only_the_allowed_tools_can_be_called(model_of):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    call = '<tool_call>\n{"name": '
    for answer, is_allowed in ("No.", True), (f'{call}"get-time"', True), (f'{call}"write"', False):
        assert allows(model_of("qwen3"), answer, tools=TOOLS, tool_choice=choice) == is_allowed


def test_a_string_may_spell_any_character_as_an_escape(model_of):
    schema = {"type": "string", "maxLength": 7}
    assert allows(model_of("qwen3"), json.dumps("Tromsø\N{SNOWBOARDER}"), json_schema=schema)
    assert not allows(model_of("qwen3"), json.dumps("\ud800"), json_schema=schema)


def test_a_grammar_does_not_keep_its_tokenizer_alive(tmp_path):
    model = Model(write_family(tmp_path, "qwen3"))
    model.prepare(json_schema={})
    tokenizer = weakref.ref(model.tokenizer)
    del model
    gc.collect()
    assert tokenizer() is None


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "llama3"])
def test_an_answer_after_reasoning_fits_to_its_last_space(model_of, family):
    model, rng = model_of(family), random.Random(0)
    prepared = model.prepare(regex=r"\n (</think>|<\|end\|>) \d ")
    for _ in range(8):
        assert re.fullmatch(r"\n (</think>|<\|end\|>) \d ", random_answer(model, prepared, rng)[0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"json_schema": {"type": "array", "uniqueItems": True}},
            "JSON schema cannot be compiled.*uniqueItems",
        ),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"const": {1, 2}}}, "json_schema is not JSON"),
        ({"json_schema": "{}"}, "must be a dict"),
        ({"regex": "(?=a)b"}, "regex cannot be compiled.*look-around"),
        ({"regex": "a\\"}, "regex"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"tools": [{"name": "a b"}]}, "a tool's name"),
        ({"tools": [{"name": "a"}] * 2}, "same name"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "schema of an object"),
        (
            {"tools": [{"name": "a", "parameters": {"not": {}}}], "tool_choice": "required"},
            "a tool's parameters",
        ),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "not among the tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": "required"}, "no tools"),
        ({"template_variables": {"messages": []}}, "cannot be set"),
        ({"template_variables": {"_budget": 1}}, "cannot be set"),
    ],
)
def test_what_cannot_be_done_is_refused_at_once(model_of, options, cause):
    with pytest.raises(pagedcl.InputError, match=cause):
        model_of("qwen3").prepare(**options)


def test_a_regex_stays_a_regex_in_the_grammar(model_of):
    model = model_of("qwen3")
    prepared = model.prepare(regex='a/ "b"\nstart: /c')
    assert random_answer(model, prepared, random.Random(0))[0] == 'a/ "b"\nstart: /c'


@pytest.mark.parametrize(("format", "time"), [("date", ""), ("date-time", "T10:00:00Z")])
def test_only_dates_of_the_calendar_are_allowed(model_of, format, time):
    model = model_of("llama3")
    constraint = model.prepare(json_schema={"anyOf": [{"type": "string", "format": format}]}).constraint
    for year in 0, 1, 4, 400, 1900, 2000, 2023, 2024:
        for month, day in (2, 9), (2, 28), (2, 29), (2, 30), (4, 31), (12, 31):
            tokens = model.tokenizer.encode(f'"{year:04}-{month:02}-{day:02}{time}"')
            is_real = year > 0 and day <= calendar.monthrange(year, month)[1]
            assert (constraint.allowed(tokens) == tokens) == is_real
