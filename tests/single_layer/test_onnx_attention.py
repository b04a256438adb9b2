"""ONNX's own cases of its Attention operator: those that the CPU plugin gets right are right here too."""

import importlib

import numpy as np
from onnx.backend.test.case import node as node_cases

from tests.oracle import core, on_cpu, on_device


def attention_cases():
    # Importing the module registers its cases; collect_testcases would spend half a minute on other ops.
    importlib.import_module("onnx.backend.test.case.node.attention")
    return [case for case in node_cases._NodeTestCases if case.model.graph.node[0].op_type == "Attention"]


def is_right(compiled, case):
    inputs, expected = case.data_sets[0]
    used = {name for port in compiled.inputs for name in port.names}
    named = zip((each.name for each in case.model.graph.input), inputs, strict=True)
    actual = compiled({name: value for name, value in named if name in used}).values()
    return all(
        a.shape == b.shape and np.allclose(a.astype(np.float32), b.astype(np.float32), case.rtol, case.atol)
        for a, b in zip(actual, expected, strict=True)
    )


def test_every_case_that_the_cpu_plugin_gets_right():
    results = {}
    for case in attention_cases():
        try:
            model = core().read_model(case.model.SerializeToString())
            expected_to_pass = is_right(on_cpu(model), case)
        except RuntimeError:  # a case that is newer than OpenVINO's front end
            continue
        if expected_to_pass:
            results[case.name] = is_right(on_device(model), case)
    assert len(results) >= 50
    assert [name for name, right in results.items() if not right] == []
