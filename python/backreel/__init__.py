"""Tensors with a tape, and exact, deterministic kernels for experts, attention, RWKV-7, neighbours and top-k.

The names are those of the C++ library, with options as keywords. Any op takes NumPy, PyTorch, JAX and CuPy
arrays. `backreel.torch` has the main ops for PyTorch's autograd, and is imported only on request.
"""

from backreel._core import *  # noqa: F403
from backreel._core import __version__ as __version__

# isort: split
from backreel import reference as reference
from backreel import testing as testing
from backreel._checkpoints import TrainingState as TrainingState
from backreel._checkpoints import load_checkpoint as load_checkpoint
from backreel._checkpoints import save_checkpoint as save_checkpoint
from backreel._creation import tensor as tensor
from backreel.protocols import Array as Array
from backreel.testing import CheckReport as CheckReport
from backreel.testing import assert_close as assert_close
from backreel.testing import assert_equal as assert_equal
from backreel.testing import compare_with_cpu as compare_with_cpu
from backreel.testing import error_ratio as error_ratio
from backreel.testing import gradcheck as gradcheck
