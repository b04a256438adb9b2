"""How an encoder's vectors for tokens become one for the text, as sentence-transformers records it."""

import json
from pathlib import Path

from pagedcl.errors import ModelError
from pagedcl.loading.formats.files import is_listed, read_json, read_text

POOLING_FILES = ("modules.json", "1_Pooling/config.json")
POOLINGS = ("mean", "cls", "last")

_NAMES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}


def read_pooling(folder: Path) -> str | None:
    """None if the folder does not say. Anything beyond pooling and normalizing is refused."""
    modules, config = folder / POOLING_FILES[0], read_json(folder / POOLING_FILES[1])
    try:
        kinds = (
            [each["type"].rpartition(".")[2] for each in json.loads(read_text(modules))]
            if is_listed(modules)
            else []
        )
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"{modules} is not a list of modules: {error}") from error
    if others := [kind for kind in kinds if kind not in ("Transformer", "Pooling", "Normalize")]:
        raise ModelError(
            f"the model has a {others[0]} module, which is not in its graph; "
            "export it with `--library sentence_transformers`"
        )
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if "pooling_mode_" in key and on]
    modes = [str(config["pooling_mode"])] if "pooling_mode" in config else flags
    pooling = "+".join(_NAMES.get(mode, mode) for mode in modes)
    if pooling and pooling not in POOLINGS:
        raise ModelError(f"the model's pooling is {pooling}; pagedcl has {', '.join(POOLINGS)}")
    return pooling or None
