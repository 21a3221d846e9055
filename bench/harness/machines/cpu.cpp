#include <backreel/matmul.h>
#include <backreel/threads.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>

#include "bench/harness/machines/machine.h"

namespace bench {
namespace {

constexpr std::size_t kChunkBytes = std::size_t{256} << 10U;

// Calls body(chunk) on chunks that cover the bytes, on as many threads as the library uses.
template <class Body>
void for_each_chunk(std::span<std::byte> bytes, const Body& body, std::size_t chunk_bytes = kChunkBytes) {
  if (bytes.empty()) return;
  if (bytes.size() <= chunk_bytes) return body(bytes);
#pragma omp parallel for schedule(static) default(shared) num_threads(br::num_threads())
  for (std::size_t start = 0; start < bytes.size(); start += chunk_bytes) {
    body(bytes.subspan(start, std::min(chunk_bytes, bytes.size() - start)));
  }
}

// The hardware prefetches each stream by itself, and one alone leaves a third of the bandwidth unused.
std::uint64_t xor_of_words(std::span<const std::byte> bytes) {
  using Words = std::uint64_t __attribute__((vector_size(16)));
  constexpr std::size_t kStreams = 8;
  std::array<Words, 4> line{};
  const std::size_t stride = bytes.size() / kStreams / sizeof(line) * sizeof(line);
  const auto fold = [&](std::size_t start, Words& folded) {
    Words words;
    std::memcpy(&words, bytes.data() + start, sizeof(words));
    folded ^= words;
  };
  for (std::size_t start = 0; start < stride; start += sizeof(line)) {
    for (std::size_t stream = 0; stream < kStreams; ++stream) {
      for (std::size_t i = 0; i < line.size(); ++i) {
        fold(start + (stream * stride) + (i * sizeof(Words)), line[i]);
      }
    }
  }
  Words folded = line[0] ^ line[1] ^ line[2] ^ line[3];
  for (std::size_t end = (kStreams * stride) + sizeof(Words); end <= bytes.size(); end += sizeof(Words)) {
    fold(end - sizeof(Words), folded);
  }
  return folded[0] ^ folded[1];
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
    // One chunk of whole cache lines for each thread, since long streams are the fastest.
    for (const std::span bytes : {bytes_of(traffic.read), bytes_of(traffic.also_read)}) {
      for_each_chunk(bytes, load, std::max(kChunkBytes, ((bytes.size() / br::num_threads() / 64) + 1) * 64));
    }
    for_each_chunk(bytes_of(traffic.written),
                   [](std::span<std::byte> chunk) { std::memset(chunk.data(), 0, chunk.size()); });
  }

 private:
  std::atomic<std::uint64_t> checksum_ = 0;  // Keeps the compiler from dropping the loads.
};

}  // namespace

std::unique_ptr<Machine> cpu_machine() { return std::make_unique<CpuMachine>(); }

}  // namespace bench
