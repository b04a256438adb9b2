"""Convolutions, pools, resizing and the other ops of images and sound, against the CPU plugin.

Sizes are dynamic where they can be, so that each case builds one kernel for all its inputs.
"""

import itertools
from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import pagedcl
from tests.oracle import core, on_cpu, on_device
from tests.single_layer.ops.harness import Op, compile_like_a_gpu

IMAGES = [(2, 8, 9, 12), (1, 8, 6, 5)]
SOUNDS = [(2, 8, 21), (1, 8, 8)]


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def op(name, *constants, **attributes):
    return Op(name, None, attributes=attributes, constants=constants)


def sliding(name, *constants, strides=(2, 1), before=(1, 2), after=(1, 0), **attributes):
    pads = {"pads_begin": list(before), "pads_end": list(after), "auto_pad": "explicit"}
    if name not in ("MaxPool-1", "AvgPool-1", "AvgPool-14"):
        pads["dilations"] = [1] * len(strides)
    return op(name, *constants, **{"strides": list(strides), **pads, **attributes})


def pool(name, exclude=None, **attributes):
    mean = {} if exclude is None else {"exclude-pad": exclude}
    return sliding(name, **{"kernel": [3, 3], "rounding_type": "floor", **mean, **attributes})


def resize(mode, coordinates="half_pixel", by="sizes", version=11, **attributes):
    sizes, scales, axes = np.array([13, 4]), np.float32([1.7, 0.4]), np.array([2, 3])
    arguments = (sizes, scales) if version == 4 else (sizes if by == "sizes" else scales,)
    attributes |= {"shape_calculation_mode": by, "coordinate_transformation_mode": coordinates}
    return op(f"Interpolate-{version}", *arguments, axes, mode=mode, **attributes)


SQUARE = sliding("Convolution-1", noise(16, 8, 3, 3))
ALONG_TIME = {"strides": [2], "before": [1], "after": [2]}
COORDINATES = ["half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn", "align_corners"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"]
CASES = {
    "convolution": (SQUARE, IMAGES),
    "dilated": (
        sliding("Convolution-1", noise(16, 8, 2, 3), dilations=[3, 1], auto_pad="same_lower"),
        IMAGES,
    ),
    "pointwise": (sliding("Convolution-1", noise(16, 8, 1, 1), auto_pad="valid"), IMAGES),
    "groups": (sliding("GroupConvolution-1", noise(2, 16, 4, 4), **ALONG_TIME), SOUNDS),
    "depthwise": (sliding("GroupConvolution-1", noise(8, 1, 1, 3, 3), auto_pad="same_upper"), IMAGES),
    "narrow groups": (sliding("GroupConvolution-1", noise(2, 3, 4, 3), **ALONG_TIME, dilations=[2]), SOUNDS),
    "max": (pool("MaxPool-1"), IMAGES),
    "max, dilated": (pool("MaxPool-8", dilations=[2, 1]), IMAGES),
    "max, ceil": (pool("MaxPool-14", rounding_type="ceil_torch"), IMAGES),
    "mean": (pool("AvgPool-1", exclude=True, rounding_type="ceil"), IMAGES),
    "mean with padding": (pool("AvgPool-14", exclude=False, rounding_type="ceil_torch"), IMAGES),
    "mean, overhang": (pool("AvgPool-14", exclude=False, rounding_type="ceil", auto_pad="valid"), IMAGES),
    "mean, same": (pool("AvgPool-16", exclude=True, auto_pad="same_upper"), IMAGES),
    "adaptive max": (op("AdaptiveMaxPool-8", np.array([4, 7]), index_element_type="i32"), IMAGES),
    "adaptive mean": (op("AdaptiveAvgPool-8", np.array([5])), SOUNDS),
    "roll": (op("Roll-7", np.array([-2, 25, 1]), np.array([2, -1, 2])), IMAGES),
    "batch norm": (op("BatchNormInference-5", *noise(3, 8), noise(8) ** 2, epsilon=0.1), IMAGES),
    "group norm": (op("GroupNormalization-12", *noise(2, 8), num_groups=2, epsilon=0.1), SOUNDS),
    "version 4": (resize("cubic", by="scales", version=4), IMAGES),
    "bilinear_pillow": (resize("bilinear_pillow", by="scales"), IMAGES),
    "bicubic_pillow": (resize("bicubic_pillow", cube_coeff=-0.5), IMAGES),
    "scales": (resize("linear_onnx", by="scales"), IMAGES),
}
for mode, coordinates in itertools.product(["linear", "linear_onnx", "cubic"], COORDINATES):
    CASES[f"{mode} {coordinates}"] = resize(mode, coordinates), IMAGES
for rounding, coordinates in zip(ROUNDINGS, COORDINATES, strict=True):
    CASES[f"nearest {rounding}"] = resize("nearest", coordinates, nearest_mode=rounding), IMAGES
for mode in "edge", "reflect", "symmetric":
    CASES[f"pad {mode}"] = op("Pad-12", np.array([0, 0, 7]), np.array([0, -1, 3]), pad_mode=mode), SOUNDS
CHECKED = [each for each, _ in CASES.values()]


def model_of(build, shape):
    x = ops.parameter(shape, np.float32)
    return ov.Model([build(x).output(0)], [x])


def alone(op, rank=4):
    return model_of(lambda x: op.node([x]), [-1, 8, *[-1] * (rank - 2)])


def assert_like_the_cpu_plugin(model, shapes, compile=on_device, tolerance=2e-5):
    compiled, oracle = compile(model), on_cpu(model)
    for x in itertools.starmap(noise, shapes):
        expected = oracle(x)[0]
        np.testing.assert_allclose(
            compiled(x)[0], expected, 0, tolerance * np.abs(expected).max(), strict=True
        )


@pytest.mark.parametrize("name", CASES)
def test_each_op(name):
    op, shapes = CASES[name]
    assert_like_the_cpu_plugin(alone(op, len(shapes[0])), shapes)


def test_antialiasing_against_the_reference_since_the_cpu_plugin_ignores_it():
    op, x = resize("linear", antialias=True), noise(*IMAGES[0])
    expected = ov.TensorVector([ov.Tensor(ov.Type.f32, [2, 8, 13, 4])])
    model_of(lambda x: op.node([x]), x.shape).evaluate(expected, [ov.Tensor(x)])
    np.testing.assert_allclose(on_device(alone(op))(x)[0], expected[0].data, 0, 1e-5)


def test_a_residual_block_in_f16_with_compressed_filters_runs_on_the_gemm():
    def convolved(x, filters):
        return ops.convolution(x, filters, [1, 1], [1, 1], [1, 1], [1, 1])

    def block(x):
        codes = ops.convert((30 * noise(8, 8, 3, 3)).astype(np.int8), np.float32)
        first = ops.relu(convolved(x, codes * noise(8, 1, 1, 1)) + noise(1, 8, 1, 1))
        halves = [ops.convert(each.astype(np.float16), np.float32) for each in 40 * noise(2, 8, 8, 3, 3)]
        second, third = (convolved(first, each) for each in halves)  # alike in all but their filters
        return CASES["max"][0].node([second - third + first])

    model = model_of(block, IMAGES[0])
    assert_like_the_cpu_plugin(model, IMAGES[:1], lambda model: on_device(model, "f16"), 2e-3)
    request = on_device(model, "f16", PERF_COUNT=True).create_infer_request()
    request.infer(noise(*IMAGES[0]))
    assert sum("gemm" in each.exec_type for each in request.profiling_info) == 3


def test_filters_that_are_an_input():
    def by_its_own_corner(x):
        return replace(SQUARE, constants=()).node([x, ops.slice(x, [0, 0], [3, 3], [1, 1], [2, 3])])

    assert_like_the_cpu_plugin(model_of(by_its_own_corner, IMAGES[0]), IMAGES[:1], compile_like_a_gpu)


def test_windows_that_exceed_a_buffer_are_copied_in_parts(device, monkeypatch):
    model, shape = alone(SQUARE), (1, 8, 40, 40)  # the windows take 230,400 bytes
    compiled = on_device(model)
    monkeypatch.setattr(device, "caps", replace(device.caps, max_buffer=60_000))
    assert_like_the_cpu_plugin(model, [shape], lambda _: compiled)


def test_an_empty_batch_and_inputs_that_do_not_fit():
    compiled = on_device(model_of(lambda x: SQUARE.node([x]), [-1] * 4))
    assert compiled(noise(0, 8, 5, 5))[0].shape == (0, 16, 3, 5)
    with pytest.raises(pagedcl.InputError, match="7 channels meet filters for 8"):
        compiled(noise(1, 7, 5, 5))
    with pytest.raises(pagedcl.InputError, match="a window of 3 is larger than an axis of 2"):
        compiled(noise(1, 8, 5, 0))
    with pytest.raises(pagedcl.InputError, match="size 7 is too short for reflect padding of 7"):
        on_device(alone(CASES["pad reflect"][0], 3))(noise(2, 8, 7))


def test_a_maximum_whose_indices_are_read_is_left_to_the_cpu_plugin():
    x = ops.parameter(IMAGES[0], np.float32)
    node = CASES["max, ceil"][0].node([x])
    assert node.get_friendly_name() not in core().query_model(ov.Model(node.outputs(), [x]), "OCL")
