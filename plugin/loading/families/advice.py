"""What to tell someone whose checkpoint cannot be built. An export is advised only if it is known to run."""

from collections.abc import Mapping
from typing import Any

# Each of these has an export among the tests.
TEXT_EXPORTS = (
    *("bloom", "deepseek_v3", "falcon", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss"),
    *("gptj", "granite", "granitemoe", "granitemoehybrid", "lfm2", "mixtral", "mpt", "olmo2", "opt", "phi"),
    *("phi3", "phimoe", "qwen2_moe", "qwen3_5_moe_text", "stablelm", "starcoder2", "xglm"),
)
VISION_EXPORTS = ("gemma3", "gemma4", "qwen3_5_moe")
_TEXT_TASK = "text-generation-with-past"
_FOR_INT4 = "; for 4-bit weights, add `--weight-format int4`"
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def family_advice(config: Mapping[str, Any]) -> str:
    family, architectures = config.get("model_type"), config.get("architectures")
    if architectures == ["BertModel"]:
        return _export_advice("feature-extraction")
    if family not in TEXT_EXPORTS + VISION_EXPORTS:
        return "whether pagedcl can run this family in any other form is not known"
    if architectures and not any(ending in str(architectures) for ending in _GENERATORS):
        return f"its architectures, {architectures!r}, do not generate text"
    return _export_advice("image-text-to-text" if family in VISION_EXPORTS else _TEXT_TASK) + _FOR_INT4


def option_advice(name: str, value: Any) -> str:
    """What follows the refusal of an option, if anything."""
    if name == "quantization_config":
        return f"; take the checkpoint that it was quantised from, {_export_advice(_TEXT_TASK)}{_FOR_INT4}"
    if name == "hidden_act" or (name == "rope_type" and value == "longrope"):
        return f"; {_export_advice(_TEXT_TASK)}{_FOR_INT4}"
    return ""


def _export_advice(task: str) -> str:
    return f"export the model with `optimum-cli export openvino --task {task}` and load that folder"
