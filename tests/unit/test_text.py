"""The tokenizer, the chat template, and text that is streamed."""

import copy
import random
import sys

import numpy as np
import pytest

import pagedcl
from pagedcl.engine.text import TextStream
from pagedcl.loading import ModelSource, Tokenizer
from tests.exports import VOCABULARY
from tests.models.folders import EURO, write_tokenizer
from tests.unit.fake_decoder import fake_llm
from tests.unit.vocabularies import write_byte_level_tokenizer

HELLO = [{"role": "user", "content": "hi {{ 1 + 1 }}"}]


@pytest.fixture
def tokenizer(tmp_path):
    return Tokenizer(write_tokenizer(tmp_path))


def recite(tokenizer, prompt, answer, **options):
    """The deltas of text from a model that continues the prompt with this answer, and the finish reason."""
    script = [id for known in tokenizer.encode(prompt + answer) for id in ([known] if known else EURO)]
    script += [tokenizer.eos_token_id, 0]
    llm, decoder = fake_llm(vocabulary=VOCABULARY, source=ModelSource(None, tokenizer=tokenizer))
    decoder.logits = lambda tokens: np.eye(VOCABULARY)[script[len(tokens)]]
    deltas = list(llm.stream(prompt, **options))
    return [delta.text for delta in deltas], deltas[-1].finish_reason


def test_streamed_text_keeps_its_spaces_and_has_whole_characters(tokenizer):
    assert recite(tokenizer, "It is", " a € b") == ([" a", " ", "", "", "€", " b", ""], "stop")
    assert recite(tokenizer, "It is", "€", max_new_tokens=1) == (["\ufffd"], "length")


@pytest.mark.parametrize(
    ("stop", "deltas"),
    [
        ("BC", ["A", "", "B", ""]),
        (["D", "ABB"], ["", "", ""]),
        ("CDE", ["A", "B", "B", "", "", "CD"]),
    ],
)
def test_a_stop_string_is_never_shown_even_in_part(tokenizer, stop, deltas):
    assert recite(tokenizer, "x", "ABBCD", stop=stop) == (deltas, "stop")


def test_text_that_only_began_a_stop_string_comes_out_at_the_end(tokenizer):
    assert recite(tokenizer, "x", "ABC", stop="BCD", max_new_tokens=3) == (["A", "", "BC"], "length")


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<s>", "AB"),
        ("B<s>C", "A"),
        ("BC", "A"),  # the text never holds a stop string
        (["B<s>D", "s", "<", ">C"], "ABCD"),
    ],
)
def test_a_stop_string_may_name_a_whole_special_token(tokenizer, stop, text):
    assert "".join(recite(tokenizer, "x", "AB<s>CD", stop=stop)[0]) == text


@pytest.mark.parametrize("write", [write_tokenizer, write_byte_level_tokenizer])
def test_the_stream_spells_what_the_tokenizer_decodes(tmp_path, write):
    tokenizer, rng = Tokenizer(write(tmp_path)), random.Random(0)
    if write is write_tokenizer:  # its decoder drops good characters that stand beside stray bytes
        words = [EURO, *([token] for token in range(VOCABULARY + 2) if token not in EURO)]
    else:
        words = [[token] for token in range(tokenizer.codec.get_vocab_size() + 2)]
    for _ in range(500):
        prompt = rng.choice([[1], [1, 3], [40, 1, 1, 1, 1, 1]])
        answer = [token for word in rng.choices(words, k=rng.randrange(1, 8)) for token in word]
        stream = TextStream(tokenizer, prompt, ())
        text = "".join(stream.add([token], last=False) for token in answer) + stream.add([], last=True)
        assert tokenizer.decode(prompt) + text == tokenizer.decode(prompt + answer)


def text_before_a_stop(names, stop):
    """By searching the whole text after each token. None if the answer does not stop."""
    for count in range(len(names) + 1):
        full = "".join(names[:count])
        text = full.replace("<s>", "")
        starts = [text.find(string) for string in stop if string in text]
        starts += [len(full[: full.find(s)].replace("<s>", "")) for s in stop if s in full]
        if starts:
            return text[: min(starts)]
    return None


def test_streams_and_their_forks_stop_where_a_search_of_the_whole_text_does(tokenizer):
    rng, names = random.Random(0), ["a", "b", "▁a", "<s>"]
    for _ in range(2000):
        stop = ["".join(rng.choices(["a", "b", " ", "<s>"], k=rng.randrange(1, 6))) for _ in range(4)]
        answer = rng.choices(names, k=12)
        stream, text = TextStream(tokenizer, [40], stop), ""
        for count, name in enumerate(answer, 1):
            copy.copy(stream).add([EURO[0], 40, 1], last=False)
            text += stream.add([tokenizer.codec.token_to_id(name)], last=count == len(answer))
            if stream.stopped:
                break
        spelled = [name.replace("▁", " ") for name in answer]
        expected = text_before_a_stop(spelled, stop)
        assert stream.stopped == (expected is not None)
        assert text == (expected if stream.stopped else "".join(spelled).replace("<s>", ""))


def work(job):
    """The calls that a job makes, and the tokens that it gives to the tokenizer."""
    count = 0

    def counted(frame, event, _):
        nonlocal count
        count += len(frame.f_locals["ids"]) if frame.f_code is Tokenizer.decode.__code__ else 1

    sys.setprofile(counted)
    try:
        job()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    "answer_and_stop",
    [
        pytest.param(lambda size: ([EURO[0]] * size, []), id="first bytes"),
        pytest.param(lambda size: ([EURO[1]] * size, []), id="stray bytes"),
        pytest.param(lambda size: ([14, *[1] * size], ["ab"]), id="special tokens"),
        pytest.param(lambda size: ([14] * size, [f"a{n}" for n in range(size)]), id="many stop strings"),
        pytest.param(lambda size: ([14] * size, ["a" * n + "b" for n in range(size)]), id="long ones"),
    ],
)
def test_work_grows_no_faster_than_the_text(tokenizer, answer_and_stop):
    def work_for(size):
        answer, stop = answer_and_stop(size)
        stream = TextStream(tokenizer, [40], stop)
        return work(lambda: [stream.add([token], last=False) for token in answer])

    assert tokenizer.decode([14]) == "a"
    assert work_for(1000) < 20 * work_for(100)  # a search among the strings adds a logarithm


def test_prompts_and_samples_share_the_work_on_their_stop_strings(tokenizer):
    llm, _ = fake_llm(vocabulary=VOCABULARY, source=ModelSource(None, tokenizer=tokenizer))

    def work_for(count):
        stop = [f"never {number}" for number in range(count)]
        return work(lambda: llm.generate(["a", "b", "c", "d"], 4, n=8, stop=stop))

    work_for(1)
    assert work_for(1024) - work_for(1) < 10 * 1024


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
