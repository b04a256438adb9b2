"""The attention library as the attention function of a transformers model."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.models.examples import has_run, sample
from tests.models.folders import SMOLLM2


@pytest.mark.export
def test_the_sample_leaves_the_tokens_unchanged():
    command = [os.environ["PAGEDCL_EXPORT_PYTHON"], Path(__file__).with_name("with_torch.py")]
    command += [sample("transformers_attention.py"), SMOLLM2, "The capital of Japan is", "One, two, " * 4]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=900)
    assert done.returncode == 0, done.stderr
    has_run(*command)
    assert "The capital of Japan is Tokyo" in done.stdout
    tokens = json.loads(done.stdout.splitlines()[-1])
    assert tokens["ours"] == tokens["theirs"]
