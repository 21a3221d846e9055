"""Arrays that are shared with other libraries."""

import gc
import importlib
import os
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import backreel as br
from conftest import NEEDS_GPU


class Library:
    def __init__(self, name, device):
        self.module, self.name, self.device = pytest.importorskip(name), name, device

    def array(self, values):
        values = np.array(values, dtype=np.float32)
        if self.name == "torch":
            return self.module.tensor(values, device=self.device)
        if self.name == "jax.numpy":
            jax = importlib.import_module("jax")
            return jax.device_put(values, jax.devices(self.device)[0])
        return self.module.array(values)

    def address(self, array):
        if self.name == "jax.numpy":
            return array.unsafe_buffer_pointer()
        return {
            "numpy": lambda: array.ctypes.data,
            "torch": lambda: array.data_ptr(),
            "cupy": lambda: array.data.ptr,
        }[self.name]()


WRITABLE = [("numpy", "cpu"), ("torch", "cpu")] + [
    pytest.param((name, "cuda"), marks=NEEDS_GPU) for name in ("torch", "cupy")
]
JAX = [("jax.numpy", "cpu"), pytest.param(("jax.numpy", "cuda"), marks=NEEDS_GPU)]
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.fixture(params=WRITABLE + JAX, ids=str)
def library(request):
    return Library(*request.param)


@pytest.fixture(params=WRITABLE, ids=str)
def writable(request):
    return Library(*request.param)


def test_arrays_go_both_ways_without_a_copy(library):
    array = library.array([[1, 2], [3, 4]])
    assert br.from_dlpack(array).raw_data() == library.address(array)
    y = br.matmul(array, array)
    back = library.module.from_dlpack(y)
    assert (library.address(back), back.tolist()) == (y.raw_data(), [[7, 10], [15, 22]])


def test_either_side_may_drop_its_array(library):
    views = br.split(library.array(range(1000)), 500)
    back = library.module.from_dlpack(br.arange(1000, dtype="f32", device=library.device))
    gc.collect()
    others = [(library.array([-1] * 1000), br.full([1000], -1, device=library.device)) for _ in range(8)]
    assert views[0].tolist() + views[1].tolist() == back.tolist() == list(range(1000))
    del others


def test_the_tape_copies_a_foreign_array(writable):
    array = writable.array(range(100_000))
    w = br.ones([100_000], device=writable.device, requires_grad=True)
    loss = br.sum(w * array) + br.sum(w[1::1] * array[1:]) + br.sum(w[:50_000] * array[::2])
    array[77_778] = -1
    del array
    loss.backward()
    assert (w.grad[77_778].item(), w.grad[38_889].item()) == (2 * 77_778, 4 * 38_889)


def test_the_tape_copies_a_tensor_that_was_lent(writable):
    x = br.tensor([1.0, 2.0], device=writable.device, requires_grad=True)
    lent = writable.module.from_dlpack(x)
    loss = br.sum(x * x)
    lent[0] = 5
    loss.backward()
    assert x.grad.tolist() == [2, 4]


@pytest.mark.parametrize("writes", [False, True])
def test_backward_sees_a_write_to_what_was_lent_after_forward(writable, writes):
    x = br.zeros([5001], device=writable.device, requires_grad=True)
    y = br.exp(x)
    lent = writable.module.from_dlpack(y)
    if writes:
        lent[5000] = 5
        with pytest.raises(br.Error, match="modified in place"):
            br.sum(y).backward()
    else:
        br.sum(y).backward()
        assert br.min(x.grad).item() == 1


def test_recomputation_sees_a_write_to_a_foreign_array(writable):
    array = writable.array(range(100_000))
    w = br.ones([99_999], device=writable.device, requires_grad=True)
    loss = br.checkpoint(lambda x: br.sum(w * x), [array[1:]])
    array[1] = -1
    with pytest.raises(br.Error, match="modified in place"):
        loss.backward()


def test_every_dtype_of_pytorch(device):
    torch = pytest.importorskip("torch")
    names = dict(
        bool="boolean", uint8="u8", int16="i16", int64="i64", float8_e4m3fn="f8e4m3fn", bfloat16="bf16"
    )
    for theirs, ours in names.items():
        array = torch.tensor([1, 0], device=device).to(getattr(torch, theirs))
        shared = br.from_dlpack(array)
        assert (shared.dtype.name, shared.tolist(), torch.from_dlpack(shared).dtype) == (
            ours,
            [1, 0],
            array.dtype,
        )


def test_a_view_outlives_the_storage_that_pytorch_replaces(device):
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.ones(1000, device=device))
    view = br.from_dlpack(weight)
    weight.data = weight.data.half()
    others = [torch.zeros(1000, device=device) for _ in range(8)]
    assert br.sum(view).item() == 1000
    del others


def test_a_lazy_negation_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(br.Error, match="resolve_neg"):
        br.exp(torch.tensor([1j]).conj().imag)


def test_read_only_memory_is_shared_but_never_written():
    array = np.frombuffer(bytes(16), dtype=np.float32)
    shared = br.from_dlpack(array)
    assert shared.raw_data() == array.ctypes.data
    with pytest.raises(br.Error, match="read-only"):
        shared[1:].fill_(1)
    assert not np.from_dlpack(shared).flags.writeable
    assert not array.any()


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ones(3)[::-1], "strides must not be negative"),
        (np.ones(3, np.uint32), "no dtype matches"),
        (np.ones([1] * 9), "at most 8 axes"),
        (np.frombuffer(bytes(9), np.float32, 2, 1), "aligned"),
    ],
)
def test_an_array_that_does_not_fit_is_refused_and_released(array, cause):
    references = sys.getrefcount(array)
    with pytest.raises(br.Error, match=cause):
        br.abs(array)
    assert sys.getrefcount(array) == references


def test_a_library_with_only_the_first_dlpack():
    class Old:
        def __dlpack_device__(self):
            return 1, 0

        def __dlpack__(self, stream=None):
            return br.tensor([1, 2]).__dlpack__()

    assert br.sum(Old()).item() == 3


def test_numpy_gets_copies_unless_it_asks_to_share(device):
    x = br.ones([2], device=device)
    for copy in (x.numpy(), np.asarray(x), np.from_dlpack(x, device="cpu", copy=True)):
        copy[0] = 5
    assert x.tolist() == [1, 1]


def test_an_array_is_released_with_its_last_view():
    array = np.ones(4)
    alive = weakref.ref(array)
    view = br.from_dlpack(array)[1:]
    del array
    view.__dlpack__()  # A capsule that nobody takes.
    assert alive() is not None
    del view
    assert alive() is None


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_100000_calls_leak_nothing(writable):
    array, sizes = writable.array(np.ones((4, 4))), np.array([4])
    b = br.ones([1, 4, 4], device=writable.device, requires_grad=True)

    def run(rounds):
        for _ in range(rounds):
            y = br.gmm(array, b, sizes)
            y.backward(array)
            writable.module.from_dlpack(br.topk(y.detach(), 1).values)
            with pytest.raises(br.Error):
                br.gmm(array, array, sizes)
        gc.collect()
        return br.memory_stats(writable.device).live_bytes, sys.getrefcount(array), sys.getrefcount(sizes)

    before, resident = run(2000), resident_bytes()
    assert run(25_000) == before
    assert resident_bytes() - resident < 500_000


def test_a_long_call_releases_the_gil():
    x, ticks, done = br.randn([3000, 64]), [0], threading.Event()

    def tick():
        while not done.wait(0.0001):
            ticks[0] += 1

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # So that the other thread runs only where the GIL is released on purpose.
    thread = threading.Thread(target=tick)
    try:
        thread.start()
        before = ticks[0]
        br.knn(x, x, 4, direct=True)
        assert ticks[0] > before
    finally:
        done.set()
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_work_on_another_stream_stays_in_order(name, gpu):
    module = pytest.importorskip(name)
    stream = module.cuda.Stream() if name == "torch" else module.cuda.Stream(non_blocking=True)
    slow = br.ones([4096, 4096], device=gpu)
    with stream:
        theirs = Library(name, gpu).array(np.zeros((4096, 4096)))
        for value in range(1, 4):
            theirs += ((theirs @ theirs) @ theirs > -1) * 1.0  # A slow write, which we must follow.
            ours = br.mean(theirs)
            slow @ slow  # Holds our stream up, so that their next write would overtake our read.
            again = br.mean(theirs)
            theirs += 1
            theirs -= 1
            assert (ours.item(), again.item()) == (value, value)

            lent = module.from_dlpack(br.full([4096, 4096], value, device=gpu))
            theirs @ theirs
            total = lent.mean()
            del lent
            br.zeros([4096, 4096], device=gpu)  # It reuses the memory.
            assert float(total) == value
