#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// @{ Wraps `function` so that all its kernels on `device` run as one CUDA graph launch. It may run backward
/// and an optimizer's step. On the CPU every call runs it eagerly, and refuses what a GPU would.
///
/// On a GPU the first call captures the graph, and every call replays it with copies of that call's inputs,
/// the optimizers' current learning rates and step counts, and fresh random numbers. Inputs of other shapes
/// get another graph. Inputs and results are untracked. Any other host code in `function` runs only during
/// capture, which throws if the function synchronizes with the GPU or keeps a tensor that it made.
Function capture(Device device, Function function);
MultiFunction capture(Device device, MultiFunction function);
/// @}

}  // namespace backreel
