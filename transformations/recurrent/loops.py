"""Proves that a loop over tokens is the gated delta rule or Mamba-2's scan.

Nothing is read from the loop's body. Its inputs are tried in each role, until the op gives what it gave.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import Any

import numpy as np

from pagedcl.transformations.ops import GatedDeltaRule, SelectiveScan
from pagedcl.transformations.recurrent.recurrence import Experiment, Form, Observation

_INPUTS = 5  # of either op


def loop_form(experiment: Experiment, epsilon: float | None, most_sequences: int) -> Form | None:
    """`epsilon` is that of an L2 norm which lies between the leaves and the loop."""
    if len(experiment.state.shape) != 4 or len(experiment.leaves) != _INPUTS:
        return None
    first, *others = experiment.probes(most_sequences)
    for form in _forms(experiment, epsilon):
        maths = gated_delta_rule if form.op is GatedDeltaRule else selective_scan
        scaled = _with_scale(form, first) if form.op is GatedDeltaRule else form
        if all(seen.agrees_with(*seen.predicted(scaled, maths)) for seen in (first, *others)):
            return scaled
    return None


def _forms(experiment: Experiment, epsilon: float | None) -> Iterator[Form]:
    """Each way to wire an op that the sizes allow."""
    state, output = experiment.state, experiment.output.width
    for axes in permutations(axis for axis in range(4) if axis != state.batch_axis):
        heads, rows, columns = (state.shape[axis] for axis in axes)
        for roles in permutations(range(_INPUTS)):
            first, second, third, *gates = (experiment.leaves[role].width for role in roles)
            if gates != [heads, heads]:
                continue
            if first == second and third == output == heads * columns and _groups(first, rows, heads):
                attributes: dict[str, Any] = {
                    "num_k_heads": first // rows,
                    "num_v_heads": heads,
                    "k_head_size": rows,
                    "v_head_size": columns,
                    "scale": 1.0,
                    "normalize": epsilon is not None,
                    "epsilon": epsilon or 0.0,
                }
                yield Form(GatedDeltaRule, attributes, roles, (state.batch_axis, *axes))
            if second == third and first == output == heads * rows and _groups(second, columns, heads):
                attributes = {"num_heads": heads, "num_groups": second // columns}
                attributes |= {"head_size": rows, "state_size": columns}
                yield Form(SelectiveScan, attributes, roles, (state.batch_axis, *axes))


def _groups(width: int, size: int, heads: int) -> bool:
    """Whether a width is some vectors of this size, each for as many heads."""
    return width % size == 0 and heads % (width // size) == 0


def _with_scale(form: Form, seen: Observation) -> Form:
    unscaled = seen.predicted(form, gated_delta_rule)[0]
    scale = float(np.vdot(unscaled, seen.output) / np.vdot(unscaled, unscaled))
    usual = (1.0, form.attributes["k_head_size"] ** -0.5)
    scale = next((exact for exact in usual if math.isclose(scale, exact, rel_tol=1e-6)), scale)
    return dataclasses.replace(form, attributes=form.attributes | {"scale": scale})


def _by_head(tensors: Sequence[np.ndarray], groups: int, heads: int) -> list[np.ndarray]:
    """[batch, new, groups * size] as [new, batch, heads, size]."""
    return [
        each.reshape(*each.shape[:2], groups, -1).repeat(heads // groups, axis=2).swapaxes(0, 1)
        for each in tensors
    ]


def gated_delta_rule(
    attributes: dict[str, Any], state: np.ndarray, *inputs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """GatedDeltaRule on [batch, new, width]. Returns the output and the updated state."""
    heads, outputs = attributes["num_v_heads"], []
    query, key = _by_head(inputs[:2], attributes["num_k_heads"], heads)
    if attributes["normalize"]:
        query, key = (
            x / np.sqrt((x * x).sum(-1, keepdims=True) + attributes["epsilon"]) for x in (query, key)
        )
    for q, k, v, log_decay, beta in zip(query, key, *_by_head(inputs[2:], heads, heads), strict=True):
        state = state * np.exp(log_decay)[..., None]
        state += k[..., None] * (beta * (v - np.einsum("bhk,bhkv->bhv", k, state)))[..., None, :]
        outputs.append(attributes["scale"] * np.einsum("bhk,bhkv->bhv", q, state))
    return np.stack(outputs, axis=1), state


def selective_scan(
    attributes: dict[str, Any], state: np.ndarray, *inputs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """SelectiveScan on [batch, new, width]. Returns the output and the updated state."""
    heads, outputs = attributes["num_heads"], []
    grouped = _by_head(inputs[1:3], attributes["num_groups"], heads)
    for b, c, x, log_decay, dt in zip(
        *grouped, *_by_head([inputs[0], *inputs[3:]], heads, heads), strict=True
    ):
        state = state * np.exp(log_decay)[..., None] + (dt * x)[..., None] * b[..., None, :]
        outputs.append(np.einsum("bhpn,bhn->bhp", state, c))
    return np.stack(outputs, axis=1), state
