"""A byte-level tokenizer, to set beside the one in SentencePiece's style that the model folders have."""

from tests.models.folders import CHAT_TEMPLATE, write_json

_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]


def _name(data):
    return "".join(chr(byte if byte in _PRINTABLE else 256 + _OTHERS.index(byte)) for byte in data)


def write_byte_level_tokenizer(folder):
    """In GPT-2's style: every byte, some words, and tokens that end or begin within a character."""
    special = ["<unk>", "<s>", "</s>"]
    pairs = [(b" ", b"f"), (b"\xe2", b"\x82"), (b" ", b"\xe2\x82"), (b"\xac", b"!"), (b"\xef", b"\xbf")]
    merges = [[_name(left), _name(right)] for left, right in [*pairs, (b"\xef\xbf", b"\xbd")]]
    tokens = [*special, *(_name([byte]) for byte in range(256)), *map("".join, merges)]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": token, **flags} for id, token in enumerate(special)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": merges},
    }
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", {"eos_token": "</s>", "chat_template": CHAT_TEMPLATE})
    return folder
