#pragma once

#include <iosfwd>
#include <string_view>

struct CUstream_st;  // What cudaStream_t points to; naming it here keeps CUDA's headers out.

namespace backreel {

/// Where a tensor's elements live.
class Device {
 public:
  /// The host, which is always there.
  static constexpr Device cpu() { return Device(kCpuIndex); }
  /// The GPU with that index. Throws, saying why, if there is none.
  static Device cuda(int index = 0);
  /// The first GPU, else the CPU.
  static Device best();
  /// Takes "cpu", "cuda", "cuda:1" or "auto".
  static Device parse(std::string_view name);

  constexpr bool is_cpu() const { return index_ == kCpuIndex; }  ///< Whether it is the host.
  constexpr bool is_cuda() const { return !is_cpu(); }           ///< Whether it is a GPU.
  constexpr int index() const { return index_; }                 ///< The CUDA ordinal; -1 for the CPU.

  bool operator==(const Device&) const = default;

 private:
  static constexpr int kCpuIndex = -1;
  constexpr explicit Device(int index) : index_(index) {}

  int index_;
};

/// Prints as "cpu" or "cuda:0".
std::ostream& operator<<(std::ostream& out, Device device);

/// How many GPUs there are: 0 without a driver, and in a CPU-only build.
int cuda_device_count();

/// Waits for the device's queued work, and throws if a kernel found a bad index meanwhile.
void synchronize(Device device);

/// The cudaStream_t that runs all of a GPU's work, for custom kernels. Makes that GPU current, which no other
/// call does. Ask for it at each launch, because graph capture uses a different stream.
CUstream_st* cuda_stream(Device device);

}  // namespace backreel
