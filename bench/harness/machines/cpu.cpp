#include <backreel/matmul.h>
#include <backreel/threads.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>

#include "bench/harness/machines/machine.h"

namespace bench {
namespace {

// Calls body(chunk) on chunks that cover the bytes, on as many threads as the library uses.
template <class Body>
void for_each_chunk(std::span<std::byte> bytes, const Body& body) {
  constexpr std::size_t kChunkBytes = std::size_t{256} << 10U;
  if (bytes.empty()) return;
  if (bytes.size() <= kChunkBytes) return body(bytes);
#pragma omp parallel for schedule(static) default(shared) num_threads(br::num_threads())
  for (std::size_t start = 0; start < bytes.size(); start += kChunkBytes) {
    body(bytes.subspan(start, std::min(kChunkBytes, bytes.size() - start)));
  }
}

std::uint64_t xor_of_words(std::span<const std::byte> bytes) {
  std::uint64_t folded = 0;
  for (std::size_t i = 0; i < bytes.size() / sizeof(folded); ++i) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data() + (i * sizeof(word)), sizeof(word));
    folded ^= word;
  }
  return folded;
}

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name")) return line.substr(line.find(':') + 2);
  }
  return "CPU";
}

class CpuMachine : public Machine {
 public:
  CpuMachine() : Machine(br::Device::cpu()) {}

  std::string hardware() const override {
    const int threads = br::num_threads();
    return processor_name() + ", " + std::string(br::cpu_vector_level()) + ", " + std::to_string(threads) +
           (threads == 1 ? " thread" : " threads");
  }

  double time(const std::function<void()>& call) override {
    const auto start = std::chrono::steady_clock::now();
    call();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }

  br::Tensor gemm(const Gemm& problem) override { return br::matmul(problem.a, problem.b); }

  void copy(const br::Tensor& source, const br::Tensor& destination) override {
    const std::span from = bytes_of(source);
    const std::span to = bytes_of(destination);
    for_each_chunk(from, [&](std::span<std::byte> chunk) {
      std::memcpy(to.data() + (chunk.data() - from.data()), chunk.data(), chunk.size());
    });
  }

  void read_write(const Traffic& traffic) override {
    const auto load = [this](std::span<std::byte> chunk) {
      checksum_.store(xor_of_words(chunk), std::memory_order_relaxed);
    };
    for_each_chunk(bytes_of(traffic.read), load);
    for_each_chunk(bytes_of(traffic.also_read), load);
    for_each_chunk(bytes_of(traffic.written),
                   [](std::span<std::byte> chunk) { std::memset(chunk.data(), 0, chunk.size()); });
  }

 private:
  std::atomic<std::uint64_t> checksum_ = 0;  // Keeps the compiler from dropping the loads.
};

}  // namespace

std::unique_ptr<Machine> cpu_machine() { return std::make_unique<CpuMachine>(); }

}  // namespace bench
