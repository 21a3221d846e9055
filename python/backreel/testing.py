"""Checks for your own kernels. A mismatch raises AssertionError, and bad input backreel.Error."""

import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy

from backreel._core import Error, _checks
from backreel._core._checks import CheckReport as CheckReport
from backreel._core._checks import error_ratio as error_ratio
from backreel.protocols import Array

# pytest leaves these frames out of a failure's traceback, so that it ends at the caller's line.
__tracebackhide__ = True

Option = bool | int | float | str | Enum | None
Values = Array | Sequence[Any] | float | None


def check(op: str, arrays: Mapping[str, Values], /, **options: Option) -> str:
    """Judges an op's results by the f64 reference, as `backreel-check` does, and returns its table.

    `arrays` holds the op's inputs and any of its results, such as a, b, batch_sizes, dy, y, da and db for
    "gmm". The options are the program's flags: `trans_b=True` for `--trans-b`.
    """
    if op in ("compare", "list"):
        raise Error(f"check: {op!r} is no op")
    return _run_checker([op, "arrays"], options, arrays, {})


def compare(actual: Mapping[str, Values], expected: Mapping[str, Values], /, **options: Option) -> str:
    """Compares two sets of named arrays, as `backreel-check compare` does, and returns its table."""
    return _run_checker(["compare", "actual", "expected"], options, actual, expected)


def assert_close(
    actual: Values,
    expected: Values,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    reduce_dim: int = 1,
    equal_nan: bool = False,
) -> None:
    """Needs equal shapes, and |actual - expected| <= atol * reduce_dim + rtol * |expected| for each element.

    The defaults follow the dtype of `actual` and the size of the expected values. The devices may differ.
    """
    _require(
        _checks.why_not_close(
            _as_array(actual),
            _as_array(expected),
            rtol=rtol,
            atol=atol,
            reduce_dim=reduce_dim,
            equal_nan=equal_nan,
        )
    )


def assert_equal(actual: Values, expected: Values, *, equal_nan: bool = False) -> None:
    """Needs equal dtypes, shapes and values."""
    _require(_checks.why_not_equal(_as_array(actual), _as_array(expected), equal_nan))


def gradcheck(function: Callable[..., Array], inputs: Sequence[Array]) -> CheckReport:
    """Compares the tape's gradients of function(*inputs) with finite differences in f64."""
    return _passed(_checks.gradcheck(function, inputs))


def compare_with_cpu(function: Callable[..., Array], inputs: Sequence[Array]) -> CheckReport:
    """Compares function(*inputs) and its gradients with those of the same function on the CPU, in f64."""
    return _passed(_checks.compare_with_cpu(function, inputs))


def _as_array(values: Any) -> Any:
    """Also for lists, numbers, and NumPy's reversed views, which DLPack refuses."""
    is_shared = hasattr(values, "__dlpack__") and not isinstance(values, numpy.ndarray | numpy.generic)
    return values if is_shared or values is None else numpy.asarray(values, order="C")


def _require(why_not: str | None) -> None:
    if why_not is not None:
        raise AssertionError(why_not)


def _passed(report: CheckReport) -> CheckReport:
    _require(None if report else f"a comparison failed, or there was none\n{report}")
    return report


def _run_checker(
    command: list[str],
    options: Mapping[str, Option],
    arrays: Mapping[str, Any],
    expected: Mapping[str, Any],
) -> str:
    # Leaving it out would let a gradient that was never computed pass.
    for name, array in (*arrays.items(), *expected.items()):
        if array is None:
            raise Error(f"check: {name} is None. Leave out what there is none of")
    flags = [
        f"--{name.replace('_', '-')}={str(getattr(value, 'name', value)).lower()}"
        for name, value in options.items()
        if value is not None
    ]
    given = ({name: _as_array(array) for name, array in named.items()} for named in (arrays, expected))
    passed, table = _checks.run_checker([*command, *flags], *given)
    # Its hints name the program's flags.
    table = re.sub(r"--precision (\w+)", r'precision="\1"', table)
    table = re.sub(r"--(unsorted|strict)\b", r"\1=True", table)
    _require(None if passed else f"{command[0]} found a mismatch\n{table}")
    return table
