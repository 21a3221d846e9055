import gc
import re
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import backreel as br

ROOT = Path(__file__).parents[2]


def test_a_tensor_describes_itself(device):
    x = br.arange(6, dtype="f32", device=device).reshape([2, 3]).transpose(0, 1)
    assert (x.shape, x.strides, x.dtype, x.device) == ((3, 2), (1, 3), br.f32, br.Device.parse(device))
    assert (x.dim(), x.size(-1), x.numel(), len(x), x.is_contiguous()) == (2, 2, 6, 3, False)
    assert x.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert repr(x).startswith("f32[3,2]")


def test_values_keep_their_kind():
    assert [br.tensor(v).dtype for v in (1.5, [1], [True], np.ones(1), np.float16(1))] == [
        br.f32, br.i64, br.boolean, br.f64, br.f16,
    ]  # fmt: skip
    assert [br.tensor(v).item() for v in (1.5, 2**62 + 1, True)] == [1.5, 2**62 + 1, True]
    assert br.tensor(0.1, dtype=br.f64).item() == 0.1
    assert br.tensor(np.arange(4)[::-1], [2, 2]).tolist() == [[3, 2], [1, 0]]
    assert br.tensor([1.5], dtype="bf16").numpy().dtype == np.float32
    with pytest.raises(br.Error, match="300"):
        br.tensor([300], dtype=br.u8)


def test_indexing_gives_views():
    x = br.arange(12).reshape([3, 4])
    assert x[-1, 1:3].tolist() == [9, 10]
    assert [row.tolist()[0] for row in x] == [0, 4, 8]
    x[1:].fill_(0)
    assert br.sum(x).item() == 6
    for index, error in [
        (3, IndexError),
        ((0, 0, 0), IndexError),
        (slice(0, 3, 2), ValueError),
        (True, TypeError),
    ]:
        with pytest.raises(error):
            x[index]


def test_operators_agree_with_numpy(device):
    a, b = np.array([1.0, 2.0, 4.0]), np.array([3.0, 2.0, 1.0])
    x, y = br.tensor(a, device=device), br.tensor(b, device=device)
    for text in "x+y x-2 2-x x*y 3/x x/y -x abs(-x) x**2 2**x x@y x<y x<=2 2<x x==y x!=y ~(x>y) (x>1)&(y>1) (x>2)|(y>2)".split():  # noqa: E501, SIM905
        np.testing.assert_allclose(
            eval(text, {"x": x, "y": y}).numpy(), eval(text, {"x": a, "y": b}), err_msg=text
        )


def test_an_array_on_the_left_is_recorded():
    x = br.ones([2], dtype=br.f64, requires_grad=True)
    br.sum(np.array([2.0, 3.0]) * x).backward()
    assert x.grad.tolist() == [2, 3]


def test_numbers_are_not_tensors():
    w, p = br.ones([1], requires_grad=True), br.tensor(2.0, requires_grad=True)
    assert ((np.float64(2) * w * np.int64(3)).dtype, (w ** p.detach()).item()) == (br.f32, 1)
    for loses_gradient in (lambda: w**p, lambda: br.clamp(w, p, 9), lambda: br.attention(w, w, w, scale=p)):
        with pytest.raises(TypeError):
            loses_gradient()


def test_assignment_writes_in_place_unless_it_is_recorded():
    parameters = [br.ones([2], requires_grad=True)]
    loss = br.zeros([])
    loss += br.sum(parameters[0])
    loss *= 3
    loss.backward()
    for p in parameters:
        with pytest.raises(br.Error, match="NoGrad"):
            p -= 1
        with br.NoGrad():
            p -= 0.5 * p.grad
        assert p.requires_grad
    assert parameters[0].tolist() == [-0.5, -0.5]


def test_names_stand_for_dtypes_and_devices(device):
    x = br.scalar(0.25).to("f16").to(device)
    assert (x.dtype, x.device, x.device, f"{x:.3f}") == (br.f16, device, br.Device(device), "0.250")


def test_an_object_that_holds_a_capture_of_its_method_is_collected():
    class Model:
        def step(self, x):
            return x * 2

    model = Model()
    model.captured = br.capture("cpu", model.step)
    assert model.captured(br.scalar(2)).item() == 4
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_the_tape(device):
    x = br.tensor([1.0, 2.0], device=device, requires_grad=True)
    assert x.grad is None
    y = x * x
    assert (y.requires_grad, y.is_leaf) == (True, False)
    assert "mul" in br.format_tape(y)
    y.backward(br.ones_like(y), retain_tape=True)
    br.sum(y).backward()
    assert x.grad.tolist() == [4, 8]
    with br.NoGrad():
        assert not (x * x).requires_grad
    assert br.is_grad_enabled()
    with pytest.raises(br.Error, match="already run"):
        br.sum(y).backward()


def test_ops_of_ones_own():
    def cube(x):
        return br.record("cube", [x], x.detach() ** 3, lambda dy: dy * 3 * x**2)

    def product(a, b):
        def backward(context):
            return [context.grad() * context.saved(1 - i) if context.needs(i) else None for i in range(2)]

        return br.record("product", inputs=[a, b], outputs=[a * b], saved=[a, b], backward=backward)[0]

    assert br.gradcheck(lambda a, b: product(cube(a), b), [br.randn([3]), br.randn([3])])
    with pytest.raises(AssertionError, match="FAILED"):
        br.gradcheck(lambda x: br.record("wrong", [x], x * x, lambda dy: dy * x), [br.randn([3])])


def test_an_exception_passes_through_backward():
    x = br.ones([1], requires_grad=True)
    with pytest.raises(ZeroDivisionError):
        br.record("broken", [x], x * 2, lambda dy: 1 / 0).backward()


def test_checkpoint_and_capture(device):
    w = br.randn([4, 4], device=device, requires_grad=True)
    x = br.randn([3, 4], device=device)
    br.sum(br.tanh(x @ w)).backward()
    expected = w.grad

    def step(x):
        w.clear_grad()
        br.sum(br.checkpoint(lambda x: br.tanh(x @ w), [x])).backward()
        return w.grad

    br.assert_equal(step(x), expected)
    captured = br.capture(device, lambda a, b: (a + b, a * b))
    for value in (2, 3):
        results = captured(*[br.full([1], value, device=device)] * 2)
        assert [result.item() for result in results] == [2 * value, value**2]


def test_errors_name_their_cause():
    with pytest.raises(br.Error, match=r"gmm: a must be \[M, K\]"):
        br.gmm(br.ones([2]), br.ones([1, 2, 2]), br.tensor([2]))
    with pytest.raises(br.Error, match="cpu, cuda, cuda:N or auto"):
        br.ones([1], device="gpu")
    with pytest.raises(ValueError, match="euclidean, inner_product, cosine, but is 'l2'"):
        br.knn(br.ones([1]), br.ones([1]), 1, metric="l2")
    with pytest.raises(TypeError):
        br.exp([1.0])
    with pytest.raises(MemoryError, match="out of memory"):
        br.empty([2**50])


def test_every_public_function_is_bound():
    # These deal in pointers, streams or C++'s own types, or have another name here.
    left_out = {"from_blob", "copy_on_save", "run_in_framework", "dtype_name", "printable", "print_tape"}
    left_out |= {"write_tape_graphviz", "next_cache"}
    headers = [
        path for module in ("core", "autograd", "ops") for path in ROOT.glob(f"{module}/include/*/*.h")
    ]
    headers = [path for path in headers if path.stem not in ("dlpack", "eigen", "passes")]
    for module, paths in ((br, headers), (br.reference, ROOT.glob("ops/reference/include/**/*.h"))):
        text = re.sub(r"(?s)namespace detail \{.*?\n\}", "", "".join(path.read_text() for path in paths))
        names = set(re.findall(r"(?m)^(?:\[\[nodiscard\]\] )?[A-Za-z][\w:<>*]* (\w+)\(", text))
        assert len(names) > 50
        assert {name for name in names - left_out if not hasattr(module, name)} == set()


def test_importing_it_imports_no_framework():
    code = "import sys, backreel; print([name for name in ('torch', 'jax', 'cupy') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
