#pragma once

#include <backreel/device.h>

#include <functional>

// A user's kernel is captured only on the stream that cuda_stream() returns during the capture.
// On any other it would run once and be missing from the graph, and CUDA has no way to tell.
namespace backreel::detail {

// Calls `work`, and throws if it took the address of a tensor on the device outside any op, but never called
// cuda_stream().
void watch_user_kernels(Device device, const std::function<void()>& work);

void note_cuda_stream_call();
// The library is launching a kernel or a copy, which accounts for the addresses that were just taken.
void note_launch();

}  // namespace backreel::detail
