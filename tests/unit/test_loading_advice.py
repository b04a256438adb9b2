"""An export is advised only where one is known to run."""

import json
import tarfile

import pytest

import pagedcl
from pagedcl.loading import LlamaConfig, load_model
from pagedcl.loading.families.advice import TEXT_EXPORTS, VISION_EXPORTS
from tests.exports import ARCHIVES


def family_in(archive):
    with tarfile.open(archive) as files:
        return json.load(files.extractfile("config.json"))["model_type"]


def test_each_advised_family_has_an_export_among_the_tests():
    for family in TEXT_EXPORTS + VISION_EXPORTS:
        assert family in map(family_in, sorted(ARCHIVES.rglob(f"{family}*.tar.xz")))


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ({"model_type": "lfm2", "architectures": ["Lfm2ForCausalLM"]}, "--task text-generation-with-past"),
        ({"model_type": "gemma3"}, "--task image-text-to-text"),
        ({"model_type": "llama", "hidden_act": "gelu"}, "optimum-cli export"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "--task feature-extraction"),
        ({"model_type": "bert", "architectures": ["BertForSequenceClassification"]}, None),
        ({"model_type": "mamba"}, None),
        ({"model_type": ["gpt2"]}, None),
        ({"model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"]}, None),
        ({"model_type": "llama", "is_causal": False}, None),
    ],
)
def test_the_advice(config, advice):
    with pytest.raises(pagedcl.ModelError, match=advice) as refusal:
        LlamaConfig.parse(config)
    assert advice or "export" not in str(refusal.value)


def test_a_gguf_file_is_refused_by_name(tmp_path):
    (path := tmp_path / "model.GGUF").write_bytes(b"GGUF")
    with pytest.raises(pagedcl.ModelError, match="GGUF files do not load"):
        load_model(path)
