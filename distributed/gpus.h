#pragma once

#include <optional>
#include <utility>

#include "distributed/network.h"

// Which rank has which GPU.
namespace backreel::detail {

// A launcher may show each rank only its own GPU, so the local rank wraps around.
Device device_for(const RankInfo& info);

// Collective: why the ranks cannot each have the GPU of `device_for`, or nothing.
std::string find_gpu_shortage(Network& network);

// Collective: the first two ranks that name one GPU.
std::optional<std::pair<int, int>> find_shared_gpu(Network& network, Device device);

// These two need NCCL, and CMake picks the file that defines them.

// The same in each process that sees this GPU, whatever its device index there. Empty without NCCL.
std::string gpu_identity(Device gpu);
// Collective. Throws without NCCL.
std::unique_ptr<Collectives> connect_gpus(const Checks& check, Network& network, Device gpu);

}  // namespace backreel::detail
