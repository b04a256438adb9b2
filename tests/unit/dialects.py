"""Short chat templates that write reasoning and calls as five families do, and tokenizers for them."""

from tests.models.folders import added_token, edit_json, write_byte_tokenizer

_CHATML = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>{% else %}{{ m.content }}\
{% endif %}{% for call in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}<tool_call>
CALL
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% else %}OPEN{% endif %}{% endif %}"""
_XML_CALL = """\
<function={{ call.function.name }}>
{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>
{{ value | tojson if value is mapping or (value is iterable and value is not string) else value }}
</parameter>
{% endfor %}</function>"""
_LLAMA = """\
{% if tools %}{{ tools | tojson }}<|eot_id|>{% endif %}\
{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>

{% for call in m.tool_calls %}\
{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}\
{% else %}{{ m.content }}{% endfor %}<|eot_id|>{% endfor %}\
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>

{% endif %}"""
_GEMMA = """\
{% macro show(x) %}{% if x is string %}<|"|>{{ x }}<|"|>\
{% elif x is mapping %}{{ '{' }}\
{% for k in x %}{{ k }}:{{ show(x[k]) }}{{ ',' if not loop.last }}{% endfor %}}\
{% elif x is iterable %}[{% for each in x %}{{ show(each) }}{{ ',' if not loop.last }}{% endfor %}]\
{% else %}{{ x | tojson }}{% endif %}{% endmacro %}\
{% if tools %}{{ show(tools) }}<turn|>{% endif %}\
{% for m in messages %}<|turn>{{ m.role | replace('assistant', 'model') }}
{% if m.reasoning %}<|channel>thought
{{ m.reasoning }}
<channel|>{% endif %}{{ m.content }}{% for call in m.tool_calls %}\
<|tool_call>call:{{ call.function.name }}{{ show(call.function.arguments) }}<tool_call|>{% endfor %}<turn|>\
{% endfor %}{% if add_generation_prompt %}<|turn>model
{% endif %}"""
_HARMONY = """\
<|start|>system<|message|>{{ reasoning_effort }}{{ tools | tojson if tools }}<|end|>\
{% for m in messages %}<|start|>{{ m.role }}\
{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}\
{% for call in m.tool_calls %} to=functions.{{ call.function.name }}<|channel|>commentary json<|message|>\
{{ call.function.arguments | tojson }}\
{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}{% endfor %}<|return|>\
{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"""

_QWEN_TAGS = "<tool_call> </tool_call> <tool_response> </tool_response>"
# The template; its special tokens, the end of a turn first; and its added tokens that are not special.
FAMILIES = {
    "qwen3": (
        _CHATML.replace("CALL", "{{ call.function | tojson }}").replace("OPEN", ""),
        "<|im_end|>",
        _QWEN_TAGS,
    ),
    "qwen3_5": (_CHATML.replace("CALL", _XML_CALL).replace("OPEN", "<think>\n"), "<|im_end|>", _QWEN_TAGS),
    "llama3": (_LLAMA, "<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>", ""),
    "gemma4": (_GEMMA, '<turn|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|"|>', ""),
    "gpt_oss": (_HARMONY, "<|return|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>", ""),
}
VOCABULARY = 320  # more than the tokenizers have, as in real models


def write_family(folder, family, template=None, **settings):
    own, special, plain = FAMILIES[family]
    write_byte_tokenizer(folder, template or own, eos_token=special.split()[0], **settings)
    added = [added_token(text) for text in ("<|endoftext|>", "<|im_start|>", "<|im_end|>")]
    added += [added_token(text, special=False) for text in ("<think>", "</think>", *plain.split())]
    added += [added_token(text) for text in special.split() if text != "<|im_end|>"]
    edit_json(
        folder / "tokenizer.json", added_tokens=[{"id": id, **each} for id, each in enumerate(added, 285)]
    )
    return folder
