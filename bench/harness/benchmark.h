#pragma once

#include <backreel/tensor.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bench/harness/machines/machine.h"

// What each file in bench/ops/ defines for the harness.
namespace bench {

using Sizes = std::vector<std::int64_t>;
using Names = std::vector<std::string>;

struct Benchmark;

// One thing to measure. It holds no data yet.
struct Case {
  const Benchmark* benchmark = nullptr;
  std::string name;
  Sizes shape;  // One size for each of the benchmark's axes.
  std::string variant;
  br::DType dtype = br::f32;
  Names switches;
  std::string config = {};  // The folder of a published model whose settings it has, if any.
  std::string table = {};   // The safetensors file whose table gives it its shape, if any.

  bool has(std::string_view option) const { return std::ranges::count(switches, option) > 0; }
  bool operator==(const Case&) const = default;
};

// The bytes that a pass needs when it has the device to itself.
struct Memory {
  std::size_t peak = 0;
  // Two parts of a training step's peak: the weights with the optimizer's state, and their gradients.
  std::size_t state = 0, gradients = 0;
};

inline double in_mib(std::size_t bytes) { return static_cast<double>(bytes) / 0x1p20; }

struct Call {
  std::string name;
  std::function<void()> run;
  std::optional<Memory> memory = {};
};

// The work of one pass. Divided by its time, that is its rate.
struct Work {
  enum class Unit { flop, byte, op };
  double amount = 0;
  Unit unit = Unit::byte;
};

// A case with its data on the device. The closures own that data.
struct Fixture {
  std::function<br::Tensors()> answer;
  std::function<void(const br::Tensors& answer)> check;  // Throws WrongAnswer.
  std::vector<Call> passes;                              // The library's calls: each gets a row.
  std::vector<Call> floors;                              // Lower bounds on their time. The slowest applies.
  Work work;
  Sizes group_sizes = {};  // So that a peer can use the same groups.
  std::string note = {};
};

// A named shape. Empty lists stand for the benchmark's defaults.
struct Workload {
  // The device on which it runs by default, if any.
  enum class SizedFor { gpu, cpu, on_request };
  std::string name;
  Sizes shape;
  SizedFor sized_for = SizedFor::gpu;
  Names variants = {};
  std::vector<br::DType> dtypes = {};
  Names switches = {};      // On, whether or not the user gives them.
  std::string config = {};  // With one, the shape holds only the batch and the length.
  std::string table = {};
};

struct Switch {
  std::string name, help;
};

struct Benchmark {
  std::string name, summary;
  Names axes;
  Names variants, default_variants;
  std::vector<br::DType> default_gpu_dtypes;  // On the CPU the default is f32.
  std::vector<Switch> switches = {};
  std::vector<Workload> workloads;
  Fixture (*set_up)(const Case&, Machine&) = nullptr;
  // Optional: why a case with positive sizes cannot be run, or nothing.
  std::string (*why_invalid)(const Case&) = nullptr;
  // Optional: a random shape for a case whose other fields are set.
  Sizes (*draw_shape)(const Case&) = nullptr;
  // Optional: the whole shape of a case that has a config. Throws if that cannot be read.
  Sizes (*shape_from_config)(const Case&) = nullptr;
  // Optional: the shape of a case that searches a table of [rows, features] for its own rows.
  Sizes (*shape_from_table)(const Sizes& table) = nullptr;
};

}  // namespace bench
