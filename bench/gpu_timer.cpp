#include "gpu_timer.h"

#include <algorithm>
#include <stdexcept>

namespace bench {

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

GpuTimer::GpuTimer(backreel::Device device)
    : larger_than_cache_(
          backreel::empty({std::int64_t{256} << 20}, {.dtype = backreel::u8, .device = device})),
      stream_(backreel::cuda_stream(device)) {
  check_cuda(cudaEventCreate(&start_));
  check_cuda(cudaEventCreate(&stop_));
}

GpuTimer::~GpuTimer() {
  cudaEventDestroy(start_);
  cudaEventDestroy(stop_);
}

double GpuTimer::time_once(const std::function<void()>& call) {
  check_cuda(cudaMemsetAsync(larger_than_cache_.raw_data(), 0, larger_than_cache_.numel(), stream_));
  check_cuda(cudaEventRecord(start_, stream_));
  call();
  check_cuda(cudaEventRecord(stop_, stream_));
  backreel::synchronize(larger_than_cache_.device());
  float milliseconds = 0;
  check_cuda(cudaEventElapsedTime(&milliseconds, start_, stop_));
  return 1000.0 * milliseconds;
}

std::vector<double> GpuTimer::medians(const std::vector<std::function<void()>>& calls) {
  constexpr std::size_t kLeastRounds = 9;
  constexpr std::size_t kMostRounds = 201;
  constexpr double kEnoughMicroseconds = 2e5;
  for (const auto& call : calls) time_once(call);

  std::vector<std::vector<double>> samples(calls.size());
  double spent = 0;
  for (std::size_t round = 0; round < kLeastRounds || (round < kMostRounds && spent < kEnoughMicroseconds);
       ++round) {
    for (std::size_t i = 0; i < calls.size(); ++i) spent += samples[i].emplace_back(time_once(calls[i]));
  }
  std::vector<double> medians;
  for (std::vector<double>& times : samples) {
    std::ranges::sort(times);
    medians.push_back(times[times.size() / 2]);
  }
  return medians;
}

}  // namespace bench
