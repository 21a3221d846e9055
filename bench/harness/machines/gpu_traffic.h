#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>

namespace bench {

// One kernel that loads two ranges and zeroes a third, in whole vectors of 16 aligned bytes.
cudaError_t launch_traffic(std::span<std::byte> read, std::span<std::byte> also_read,
                           std::span<std::byte> written, cudaStream_t stream);

}  // namespace bench
