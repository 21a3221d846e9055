import numpy as np
import pytest

import backreel as br
from backreel import reference, testing
from cases import make_cases

CHECKED = [case for case in make_cases() if case.op in ("gmm", "moe", "sparse_attention", "rwkv7")]


@pytest.mark.parametrize("case", CHECKED, ids=lambda case: case.op)
def test_check_passes_a_right_result_and_fails_a_wrong_one(case, device):
    arrays = {name: br.tensor(value, device=device) for name, value in case.arguments.items()}
    options = dict(case.options)
    y = getattr(br, case.op)(**arrays, **options)
    if case.op == "rwkv7":
        y, arrays["cu_seqlens"] = y.y, options.pop("cu_seqlens")
    assert testing.check(case.op, {**arrays, "y": y}, **options).endswith("PASSED\n")
    with pytest.raises(AssertionError, match=rf"(?s){case.op} found a mismatch.*FAILED"):
        testing.check(case.op, {**arrays, "y": y * 1.001}, **options)
    testing.check(case.op, {**arrays, "y": y * 1.001}, rtol=0.002, **options)


def test_check_judges_indices_and_speaks_of_keywords():
    x = np.array([[1.0, 3.0, 2.0]])
    case = dict(x=x, indices=np.array([[2, 1]]))
    testing.check("topk", case, unsorted=True, k=2, strict=False)
    with pytest.raises(AssertionError, match="pass unsorted=True"):
        testing.check("topk", case, unsorted=False)


@pytest.mark.parametrize(
    ("op", "arrays", "options", "cause"),
    [
        ("gemm", {}, {}, "is no command"),
        ("list", {}, {}, "is no op"),
        ("topk", dict(x=np.ones(1), idx=np.ones(1)), {}, "'idx' is unknown"),
        ("topk", dict(x=np.ones(1)), {}, "no result to check"),
        ("topk", dict(x=np.ones(1), values=np.ones(1), dx=None), {}, "dx is None"),
        ("topk", dict(x=np.ones(1), values=np.ones(1)), dict(trans_b=True), "trans-b"),
    ],
)
def test_bad_input_is_no_mismatch(op, arrays, options, cause):
    with pytest.raises(br.Error, match=cause):
        testing.check(op, arrays, **options)


def test_compare():
    a = np.arange(4.0).reshape(2, 2)
    assert "1 of 1" in testing.compare({"a": a.T}, {"a": a.T.copy()}, strict=True)
    with pytest.raises(AssertionError, match="b: it is missing"):
        testing.compare({"a": a}, {"a": a, "b": a})


def test_assert_close_says_where():
    expected = reference.linear(np.ones((2, 3)), np.ones((2, 3)))
    actual = np.array([[3, 3], [3.5, 3]], dtype=np.float32)
    with pytest.raises(AssertionError, match=r"(?s)1 of 4.*\[1,0\]"):
        testing.assert_close(actual, expected)
    testing.assert_close(actual, expected, atol=0.5)
    for wrong in (actual[0], None):
        with pytest.raises(AssertionError):
            testing.assert_close(wrong, expected)
    with pytest.raises(AssertionError, match="dtypes must be equal"):
        testing.assert_equal(actual, expected)
    testing.assert_close(actual[::-1, 0], [3.5, 3], atol=0)
    assert testing.error_ratio(actual, expected) == pytest.approx(0.25 / 3)


def test_compare_with_cpu(device):
    assert testing.compare_with_cpu(lambda x: br.softmax(x, 0), [br.randn([9], dtype="bf16", device=device)])
