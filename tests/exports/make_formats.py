"""Makes archives/formats/nncf.tar.xz: one small model in each of NNCF's modes. It needs nncf 3.4.

The model has an embedding, and a product with a matrix and with a stack of them in each orientation.
"""

import tarfile
import tempfile
from pathlib import Path

import nncf
import numpy as np
import openvino as ov
import openvino.opset13 as ops

MODE = nncf.CompressWeightsMode
TOKENS, WIDTH = 4, 64
SHAPES = {"rows": (16, WIDTH), "columns": (WIDTH, 16), "stack": (2, 4, WIDTH), "columns_stack": (2, WIDTH, 4)}


def float_model():
    rng = np.random.default_rng(0)

    def weight(name, shape):
        values = np.round(rng.standard_normal(shape) * 8) / 64
        return ops.convert(ops.constant(values.astype(np.float16), name=f"{name}.weight"), "f32")

    ids = ops.parameter([2, -1], np.int64, name="ids")
    x = ops.gather(weight("embedding", (TOKENS, WIDTH)), ids, 0, name="embedding")
    products = [
        ops.matmul(x, weight(name, shape), False, shape[-1] == WIDTH, name=name)
        for name, shape in SHAPES.items()
    ]
    return ov.Model(products, [ids])


def settings():
    """By the name of each file."""
    grouped = {"all_layers": True, "group_size": 32}
    chosen = {mode.value: {"mode": mode, **grouped} for mode in MODE}
    for mode in (MODE.INT8_SYM, MODE.INT8_ASYM):
        chosen[mode.value] = {"mode": mode}
    for mode in (MODE.MXFP4, MODE.MXFP8_E4M3, MODE.NVFP4):
        del chosen[mode.value]["group_size"]
    chosen["fp8_e4m3"]["group_size"] = -1
    for name, size, dtype in [("codebook", 11, np.float32), ("codebook_of_bytes", 40, np.float16)]:
        codebook = np.sinh(np.linspace(-2, 2.2, size)).astype(np.float16).astype(dtype)
        advanced = nncf.AdvancedCompressionParameters(codebook=codebook)
        chosen[name] = {"mode": MODE.CODEBOOK, "advanced_parameters": advanced, **grouped}
    chosen["adaptive_codebook"] |= {
        "dataset": nncf.Dataset([{"ids": np.arange(TOKENS).reshape(2, -1)}]),
        # It adapts only a product with a matrix [outputs, inputs].
        "ignored_scope": nncf.IgnoredScope(names=["embedding", *list(SHAPES)[1:]]),
    }
    return chosen


if __name__ == "__main__":
    path = Path(__file__).parent / "archives/formats/nncf.tar.xz"
    path.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(path, "w:xz") as archive:
        for name, options in settings().items():
            model = nncf.compress_weights(float_model(), **options)
            ov.save_model(model, Path(folder, f"{name}.xml"), compress_to_fp16=False)
        for file in sorted(Path(folder).iterdir(), key=lambda file: (file.suffix, file.name)):
            member = tarfile.TarInfo(file.name)
            member.size = file.stat().st_size
            with file.open("rb") as content:
                archive.addfile(member, content)
