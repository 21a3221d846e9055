#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// Makes a function that does what `function` does on `device`, with one launch for all its kernels. It may
/// run backward and an optimizer's step. On the CPU every call runs it, and refuses what a GPU would.
///
/// On a GPU the first call records a CUDA graph, and every call replays it with copies of that call's inputs,
/// the optimizers' current rates and steps, and fresh random numbers. Inputs of other shapes get another
/// graph. Inputs and results are untracked. All else that `function` does on the host happens only while
/// recording, and it throws if it waits for the GPU or keeps a tensor that it made.
Function capture(Device device, Function function);
MultiFunction capture(Device device, MultiFunction function);

}  // namespace backreel
