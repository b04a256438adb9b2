"""optimum-intel on OCL, with no CPU fallback."""

import os
import subprocess

import pytest

from tests.exports import unpack
from tests.models.examples import example, has_run

WHISPER = """
assert model.request.get_compiled_model().get_property("EXECUTION_DEVICES")[0].startswith("OCL")

import torch, transformers
from optimum.exporters.openvino import export_from_model
from optimum.intel import OVModelForSpeechSeq2Seq

sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
config = transformers.WhisperConfig(
    **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
    **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
    vocab_size=64, d_model=32, num_mel_bins=8, max_source_positions=20, init_std=0.15,
)
torch.manual_seed(0)
original = transformers.WhisperForConditionalGeneration(config).eval()
inputs = {"input_features": torch.randn(1, 8, 40), "decoder_input_ids": torch.tensor([[1, 7, 9]])}
expected = original(**inputs).logits
task = "automatic-speech-recognition-with-past"
export_from_model(original, "whisper", task=task, nb_max_frames=40, feature_size=8)
settings = {"INFERENCE_PRECISION_HINT": "f32", "OCL_CPU_FALLBACK": False}
model = OVModelForSpeechSeq2Seq.from_pretrained("whisper", device="OCL", ov_config=settings)
torch.testing.assert_close(model(**inputs).logits, expected, rtol=0, atol=1e-4)
"""


@pytest.mark.export
def test_a_causal_model_loads_and_a_tiny_whisper_gives_transformers_logits(tmp_path):
    (tmp_path / "smollm2").symlink_to(unpack("llama"))
    program = example("plugin.md", "patch_openvino()") + WHISPER
    command = [os.environ["PAGEDCL_EXPORT_PYTHON"], "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=900)
    assert done.returncode == 0, done.stderr
    has_run(program)
