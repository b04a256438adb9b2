"""The tokenizer, the chat template, and text that is streamed."""

import numpy as np
import pytest

import pagedcl
from pagedcl.loading import ModelSource, Tokenizer
from tests.exports import VOCABULARY
from tests.models.folders import EURO, write_tokenizer
from tests.unit.fake_decoder import fake_llm

HELLO = [{"role": "user", "content": "hi {{ 1 + 1 }}"}]


@pytest.fixture
def tokenizer(tmp_path):
    return Tokenizer(write_tokenizer(tmp_path))


def recite(tokenizer, prompt, answer, **options):
    """The pieces of text from a model that continues the prompt with this answer, and the finish reason."""
    script = [id for known in tokenizer.encode(prompt + answer) for id in ([known] if known else EURO)]
    script += [tokenizer.eos_token_id, 0]
    llm, decoder = fake_llm(vocabulary=VOCABULARY, source=ModelSource(None, tokenizer=tokenizer))
    decoder.logits = lambda tokens: np.eye(VOCABULARY)[script[len(tokens)]]
    pieces = list(llm.stream(prompt, **options))
    return [piece.text for piece in pieces], pieces[-1].finish_reason


def test_streamed_text_keeps_its_spaces_and_has_whole_characters(tokenizer):
    assert recite(tokenizer, "It is", " a € b") == ([" a", " ", "", "", "€", " b", ""], "stop")
    assert recite(tokenizer, "It is", "€", max_new_tokens=1) == (["\ufffd"], "length")


@pytest.mark.parametrize(
    ("stop", "pieces"),
    [
        ("BC", ["A", "", "B", ""]),
        (["D", "ABB"], ["", "", ""]),
        ("CDE", ["A", "B", "B", "", "", "CD"]),
    ],
)
def test_a_stop_string_is_never_shown_even_in_part(tokenizer, stop, pieces):
    assert recite(tokenizer, "x", "ABBCD", stop=stop) == (pieces, "stop")


def test_text_that_only_began_a_stop_string_comes_out_at_the_end(tokenizer):
    assert recite(tokenizer, "x", "ABC", stop="BCD", max_new_tokens=3) == (["A", "", "BC"], "length")


def test_messages_are_text_to_the_template_and_get_one_start_token(tokenizer):
    assert tokenizer.render_chat(HELLO) == "<s>user: hi {{ 1 + 1 }}</s>assistant:"
    llm, _ = fake_llm(vocabulary=VOCABULARY, source=ModelSource(None, tokenizer=tokenizer))
    assert llm.encode(HELLO).count(1) == llm.encode("hi").count(1) == 1
    for prompt in [{"role": "user"}], [{"role": "User ", "content": "hi"}], "\udcff":
        with pytest.raises(pagedcl.InputError):
            llm.generate(prompt)


def test_where_templates_are_kept(tmp_path):
    write_tokenizer(tmp_path, [{"name": "tools", "template": "no"}, {"name": "default", "template": "yes"}])
    assert Tokenizer(tmp_path).render_chat(HELLO) == "yes"
    template = "\ufeff{% generation %}\r\n{{ 'é' | tojson }}\r\n{% endgeneration %}"
    (tmp_path / "chat_template.jinja").write_bytes(template.encode())
    assert Tokenizer(tmp_path).render_chat(HELLO) == '"é"\n'


@pytest.mark.parametrize(
    ("template", "error", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", pagedcl.ModelError, "unsafe"),
        ("{{ messages.clear() }}", pagedcl.ModelError, "unsafe"),
        ("{% for %}", pagedcl.ModelError, "not valid"),
        ("{{ raise_exception('roles must alternate') }}", pagedcl.InputError, "roles must alternate"),
        (None, pagedcl.InputError, "no chat template"),
    ],
)
def test_templates_run_in_a_sandbox_and_fail_cleanly(tmp_path, template, error, cause):
    with pytest.raises(error, match=cause):
        Tokenizer(write_tokenizer(tmp_path, template)).render_chat(HELLO)
