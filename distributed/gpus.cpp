#include "distributed/gpus.h"

#include <map>

namespace backreel::detail {

Device device_for(const RankInfo& info) {
  return cuda_device_count() == 0 ? Device::cpu() : Device::cuda(info.local_rank % cuda_device_count());
}

std::string find_gpu_shortage(Network& network) {
  const RankInfo& info = network.info();
  if (info.size == 1) return "";
  const auto sharers = find_shared_gpu(network, device_for(info));
  if (!sharers) return "";
  const int gpus = cuda_device_count();
  const std::string supply = message(info.local_size, " ranks and ", gpus, gpus == 1 ? " GPU" : " GPUs");
  return message("each rank needs a GPU of its own, but ranks ", sharers->first, " and ", sharers->second,
                 " would share one: their machine has ", network.all_gather(supply)[sharers->second],
                 ". Start fewer ranks there, or use the CPU");
}

std::optional<std::pair<int, int>> find_shared_gpu(Network& network, Device device) {
  const std::vector<std::string> identities =
      network.all_gather(device.is_cuda() ? gpu_identity(device) : "");
  std::map<std::string_view, int> owners;
  for (int rank = 0; rank < std::ssize(identities); ++rank) {
    if (identities[rank].empty()) continue;
    const auto [owner, is_free] = owners.emplace(identities[rank], rank);
    if (!is_free) return std::pair(owner->second, rank);
  }
  return std::nullopt;
}

}  // namespace backreel::detail
