"""Checks the tokens of `benchmarks.model`'s timed runs against another implementation of the model.

Rounding may turn a near tie, after which two greedy runs have nothing in common. So the reference does not
generate: it reads each sequence whole and alone, and says how far each token is from its own first choice.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import openvino as ov

from pagedcl.loading import ModelSource

# In logits. Rounding to f16 moves one by about 0.01, and an unrelated token is behind by 4 or so.
TOLERANCE = 0.1
_EXACT = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}


class Generated(NamedTuple):
    prompt: list[int]
    token_ids: list[int]


# For each new token, how far its logit is below the largest.
Reference = Callable[[Generated], np.ndarray]


@dataclass
class Verdict:
    sequences: int
    tokens: int
    first_choices: int
    worst_gap: float

    @property
    def passed(self) -> bool:
        return self.worst_gap <= TOLERANCE

    def __str__(self) -> str:
        return (
            f"{self.first_choices:,} of {self.tokens:,} tokens in {self.sequences} sequences are its first "
            f"choice; the worst is {self.worst_gap:.3f} behind"
        )


def check(sequences: list[Generated], reference: Reference, seconds: float) -> Verdict:
    """One sequence, and then as many more as there is time for, from anywhere in the batch."""
    first, *others = np.random.default_rng(0).permutation(len(sequences))
    gaps = [reference(sequences[first])]
    end = time.monotonic() + seconds
    gaps += [reference(sequences[index]) for index in others if time.monotonic() < end]
    every = np.concatenate(gaps)
    return Verdict(len(gaps), len(every), int((every == 0).sum()), float(every.max()))


def cpu_plugin_reference(source: ModelSource) -> Reference:
    """OpenVINO's CPU plugin on the same graph, in f32."""
    request = ov.Core().compile_model(source.graph, "CPU", _EXACT).create_infer_request()

    def no_past(port: ov.ConstOutput) -> np.ndarray:
        """An ONNX decoder takes its past as [batch, heads, length, size]."""
        shape = [size.get_length() if size.is_static else 0 for size in port.partial_shape]
        return np.zeros([1, *shape[1:]], port.element_type.to_dtype())

    def gaps(sequence: Generated) -> np.ndarray:
        prompt, new = sequence
        ids = np.array([prompt + new[:-1]])
        given = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size)[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        inputs = {
            port: given[port.any_name] if port.any_name in given else no_past(port)
            for port in request.model_inputs
        }
        request.reset_state()
        logits = request.infer(inputs, share_outputs=True)[0][0, -len(new) :]
        return logits.max(axis=1) - logits[np.arange(len(new)), new]

    return gaps
