"""Plain Eigen versions of the ops and their gradients, which share no code with the kernels.

They take any device and float dtype, and return f64 or indices on the CPU. Each `_backward` takes the
gradient of the op's result first.
"""

from backreel._core._reference import *  # noqa: F403
