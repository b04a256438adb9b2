"""The attention library as the attention function of a transformers model."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.models.examples import has_run, sample
from tests.models.folders import config_of, tensors_of, write_checkpoint, write_json, write_tokenizer


@pytest.mark.export
def test_the_sample_leaves_the_tokens_unchanged(tmp_path):
    write_tokenizer(write_checkpoint(tmp_path, config_of("llama"), tensors_of("llama")))
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    command = [os.environ["PAGEDCL_EXPORT_PYTHON"], Path(__file__).with_name("with_torch.py")]
    command += [sample("transformers_attention.py"), tmp_path, "Paris is", "One, two, " * 4]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=900)
    assert done.returncode == 0, done.stderr
    has_run(*command)
    assert done.stdout.count("Paris is") == 1
    tokens = json.loads(done.stdout.splitlines()[-1])
    assert tokens["ours"] == tokens["theirs"]
