"""Sends files from NumPy and safetensors through backreel and back, and runs the manual's Python.

Usage: exchange_with_python.py COPY_TENSORS BACKREEL_CHECK
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

try:
    import ml_dtypes
    import numpy as np
    import safetensors
    import safetensors.numpy
except ImportError as error:
    print(f"Skipped: {error}. It needs numpy, safetensors and ml_dtypes.")
    sys.exit(0)

COPY_TENSORS, CHECK = (Path(argument).resolve() for argument in sys.argv[1:])
HERE = Path(__file__).resolve().parent
MANUAL = HERE.parents[2] / "docs" / "guide" / "backreel-check.md"
SHAPES = [(), (0,), (7,), (3, 0, 2), (2, 3, 50)]
SHARED_DTYPES = ["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
NARROW_FLOATS = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
WIDENED = {"u2": "i4", "u4": "i8", "u8": "i8"}
GENERATOR = np.random.default_rng(0)


def any_bits(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    count = int(np.prod(shape)) * dtype.itemsize
    return GENERATOR.integers(0, 2 if dtype.kind == "b" else 256, count, np.uint8).view(dtype).reshape(shape)


def expect_values(found: np.ndarray, array: np.ndarray) -> None:
    with np.errstate(invalid="ignore"):
        assert np.array_equal(found, array.astype("f8"), equal_nan=True), (array.dtype, array.shape)


def exchange_npy() -> None:
    cases = list(itertools.product([*SHARED_DTYPES, *WIDENED], SHAPES, "<>", "CF"))
    expected = []
    for number, (code, shape, byte_order, order) in enumerate(cases):
        array = any_bits(shape, np.dtype(code))
        if code == "u8":
            array = np.asarray(array >> 1)
        expected.append(array.astype(WIDENED.get(code, code)))
        stored = (array.byteswap() if byte_order == ">" else array).view(byte_order + code).copy(order)
        with Path(f"{number}.npy").open("wb") as file:
            np.lib.format.write_array(file, stored, version=(number % 3 + 1, 0))
    paths = [f"{number}{ending}.npy" for number in range(len(cases)) for ending in ("", "copy", "values")]
    subprocess.run([COPY_TENSORS, *paths], check=True)
    for number, array in enumerate(expected):
        copy = np.load(f"{number}copy.npy")
        assert (copy.dtype, copy.shape) == (array.dtype, array.shape), cases[number]
        assert copy.tobytes() == array.tobytes(), cases[number]
        expect_values(np.load(f"{number}values.npy"), array)


def contents(*paths: str) -> dict[str, dict]:
    return {name: entry for path in paths for name, entry in safetensors.deserialize(Path(path).read_bytes())}


def exchange_safetensors() -> None:
    dtypes = [np.dtype(code) for code in SHARED_DTYPES + NARROW_FLOATS]
    arrays = {f'{dtype} "é"\n{shape}': any_bits(shape, dtype) for dtype in dtypes for shape in SHAPES}
    metadata = {"format": "np", "🙂": "\x00\\"}
    safetensors.numpy.save_file(arrays, "theirs", metadata)
    subprocess.run([COPY_TENSORS, "theirs", "ours", "values", "theirs", "index.json", "values"], check=True)

    assert contents("ours") == contents("theirs")
    with safetensors.safe_open("ours", "np") as file:
        assert file.metadata() == metadata
    for name, found in safetensors.numpy.load_file("values").items():
        expect_values(found, arrays[name])

    index = json.loads(Path("index.json").read_text(encoding="utf-8"))
    shards = set(index["weight_map"].values())
    assert len(shards) > 1
    assert contents(*shards) == contents("theirs")
    assert all(name in contents(shard) for name, shard in index["weight_map"].items())
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in arrays.values())


def load_other_dtypes() -> None:
    """Every code of each float that backreel lacks."""
    codes = np.arange(256, dtype="u1")
    nibbles = np.stack([codes & 15, codes >> 4], axis=1)
    arrays = {
        "F8_E8M0": codes.view(ml_dtypes.float8_e8m0fnu),
        "F8_E4M3FNUZ": codes.view(ml_dtypes.float8_e4m3fnuz),
        "F8_E5M2FNUZ": codes.view(ml_dtypes.float8_e5m2fnuz),
        "F4": nibbles.view(ml_dtypes.float4_e2m1fn),
    }
    for dtype, array in arrays.items():
        header = json.dumps({"x": {"dtype": dtype, "shape": array.shape, "data_offsets": [0, 256]}}).encode()
        Path("theirs").write_bytes(len(header).to_bytes(8, "little") + header + codes.tobytes())
        assert contents("theirs")["x"]["dtype"] == dtype
        subprocess.run([COPY_TENSORS, "theirs", "ours", "values"], check=True)
        expect_values(safetensors.numpy.load_file("values")["x"], array)


def open_checkpoint() -> None:
    sample = HERE / "samples" / "trainer_v2.safetensors"
    subprocess.run([COPY_TENSORS, sample, "ours", "values"], check=True)
    tensors = safetensors.numpy.load_file("ours")
    assert tensors["backreel/step"] == 201
    assert tensors["backreel/checksums"].shape == (len(tensors), 8)


def run_manual() -> None:
    """Each Python block that needs no PyTorch, and then the commands in the shell block after it."""
    pairs = re.findall(r"```python\n([^`]*)```\s*```sh\n([^`]*)```", MANUAL.read_text(encoding="utf-8"))
    runnable = [(program, commands) for program, commands in pairs if "import torch" not in program]
    assert runnable
    for program, commands in runnable:
        subprocess.run([sys.executable, "-c", program], check=True)
        path = f"{CHECK.parent}:{os.environ['PATH']}"
        subprocess.run(["bash", "-ec", commands], check=True, env={**os.environ, "PATH": path})


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    exchange_npy()
    exchange_safetensors()
    load_other_dtypes()
    open_checkpoint()
    run_manual()
