#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace lm {

// How a layer lets a token see those before it.
enum class Mixer : std::uint8_t { shift, rwkv7, attention };

inline std::map<std::string, Mixer> named_mixers() {
  return {{"shift", Mixer::shift}, {"rwkv7", Mixer::rwkv7}, {"attention", Mixer::attention}};
}

inline std::string name_of(Mixer mixer) {
  for (const auto& [name, named] : named_mixers()) {
    if (named == mixer) return name;
  }
  return {};
}

// A model's dimensions, and how it is trained.
struct Size {
  std::int64_t width, layers, experts, hidden;
  std::int64_t batch, length;
  std::int64_t steps;
  double rate;
  Mixer mixer = Mixer::shift;

  std::int64_t head_width() const { return width % 64 == 0 ? 64 : 32; }
};

inline std::map<std::string, Size> named_sizes() {
  // clang-format off
  return {
      //         width  layers  experts  hidden  batch  length  steps  rate
      {"tiny",  {   96,      4,       4,    192,    16,     64,   600, 6e-3}},
      {"small", {  256,      6,       8,    512,    32,    128,  1500, 3e-3}},
      {"large", { 1024,      8,      32,   1024,    16,   1024,   100, 1e-3}},
  };
  // clang-format on
}

}  // namespace lm
