"""Makes the tiny exports of models that change with the length of their context, in archives/contexts/.

    python tests/exports/make_contexts.py phi3

It needs what make_hybrids.py does, with these releases:

    phi3          transformers==5.15.1 huggingface_hub==1.33.0
    llama4_text   transformers==4.57.6 huggingface_hub==0.36.2
"""

import argparse
from pathlib import Path

import make_tiny

LONG = make_tiny.GROUPED | {"intermediate_size": 32, "max_position_embeddings": 131072}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 4096,
    "short_factor": [1.0, 1.0, 1.0, 1.25, 1.25, 1.5, 1.5, 2.0],
    "long_factor": [1.0, 1.5, 2.0, 4.0, 8.0, 16.0, 24.0, 32.0],
}
CONTEXTS = {
    "phi3": {"original_max_position_embeddings": 4096, "rope_parameters": LONG_ROPE},
    "llama4_text": {"no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 32},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=CONTEXTS)
    parser.add_argument("--into", type=Path, default=Path(__file__).parent / "archives" / "contexts")
    arguments = parser.parse_args()
    arguments.into.mkdir(parents=True, exist_ok=True)
    make_tiny.ARCHITECTURES |= {name: LONG | settings for name, settings in CONTEXTS.items()}
    for name in arguments.names:
        make_tiny.make(name, arguments.into)
