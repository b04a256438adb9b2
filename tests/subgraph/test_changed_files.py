"""Once a model is loaded, its files may change. Reading a truncated mapping kills the process."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import pagedcl
from tests.exports import model_path
from tests.models.folders import config_of, tensors_of, write_checkpoint
from tests.oracle import decoder_inputs, on_device


def tokens(folder):
    llm = pagedcl.LLM(folder, num_blocks=8)
    return lambda: llm.generate([list(range(3, 20))], 2, temperature=0, ignore_eos=True)[0].token_ids


def logits(folder):
    compiled = on_device(folder / "openvino_model.xml")

    def run():
        request = compiled.create_infer_request()
        compiled.get_runtime_model()
        return request.infer(decoder_inputs(request, [range(3, 20)], [[1] * 17]))[0]

    return run


def outputs(folder):
    compiled = on_device(folder / "model.xml", OCL_CPU_FALLBACK=True)
    x = np.linspace(0, 1, 3 * 2000, dtype=np.float32).reshape(1, 3, 2000)
    return lambda: np.concatenate([each.ravel() for each in compiled(x).values()])


def write_large_constants(folder):
    """They are an output, a table that decides a shape, and the operands of nodes that run on the CPU."""
    rng, x = np.random.default_rng(0), ops.parameter([1, -1, 2000], np.float32)

    def large(*shape):
        return ops.constant(rng.random(shape, np.float32))

    def branch():
        inner = ops.parameter([1, -1, 2000], np.float32)
        return ov.Model([inner * large(2000)], [inner])

    rows = ops.gather(ops.shape_of(x), [1], 0)
    choice, bodies = ops.if_op(ops.greater(rows, np.int64(1)).output(0)), [branch(), branch()]
    choice.set_then_body(bodies[0])
    choice.set_else_body(bodies[1])
    choice.set_input(x.output(0), *(body.get_parameters()[0] for body in bodies))
    results = [
        large(3000).output(0),
        ops.broadcast(np.float32(1), ops.gather(np.arange(3000) % 7, rows, 0)).output(0),
        ops.gather(large(500, 8), rows, 0).output(0),
        ops.convolution(x, large(2, 3, 500), [1], [0], [0], [1]).output(0),
        ops.convolution_backprop_data(x, large(3, 2, 500), [1]).output(0),
        choice.set_output(*(body.get_results()[0] for body in bodies)),
    ]
    ov.save_model(ov.Model(results, [x]), folder / "model.xml", compress_to_fp16=False)


def export(name):
    return lambda folder: shutil.copytree(model_path(name).parent, folder, dirs_exist_ok=True)


CASES = {
    "an IR in LLM": (export("llama_int4"), tokens),
    "a checkpoint in LLM": (
        lambda folder: write_checkpoint(folder, config_of("qwen3"), tensors_of("qwen3")),
        tokens,
    ),
    "slopes in Core": (export("bloom"), logits),
    "large constants in Core": (write_large_constants, outputs),
}


def check(name, folder):
    write, load = CASES[name]
    write(folder)
    expected, overwritten, truncated = load(folder)(), load(folder), load(folder)
    [file] = [path for path in folder.iterdir() if path.suffix in (".bin", ".safetensors")]
    with file.open("r+b") as stream:
        stream.write(b"\x3c" * file.stat().st_size)
    np.testing.assert_array_equal(overwritten(), expected)
    file.write_bytes(b"")
    np.testing.assert_array_equal(truncated(), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows lets nobody truncate a mapped file")
def test_a_loaded_model_no_longer_reads_its_weights_file(tmp_path):
    command = [sys.executable, "-m", __name__, str(tmp_path), *CASES]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    for name in sys.argv[2:]:
        print(name, flush=True)
        check(name, Path(tempfile.mkdtemp(dir=sys.argv[1])))
