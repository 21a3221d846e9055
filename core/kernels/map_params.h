#pragma once

#include <backreel/shape.h>

#include <array>
#include <cstdint>
#include <utility>

#include "core/kernels/host_device.h"

namespace backreel::detail {

// An output and its inputs, all of one shape. Axis 0 moves fastest, and axes that can be walked as one
// are already coalesced, so dense operands have a single axis.
struct Operands {
  static constexpr size_t kMaxCount = 4;
  using Axes = std::array<int64_t, Shape::kMaxRank>;

  size_t rank = 0;
  int64_t elements = 0;
  std::array<void*, kMaxCount> data{};  // The output comes first.
  // Unset past `rank`: clearing them would be a twentieth of a small op's time.
  Axes sizes;
  std::array<Axes, kMaxCount> strides;  // In elements.

  // The offset of a line (the elements along axis 0) in each of Count operands, from operand `first` on.
  template <size_t Count>
  BACKREEL_HOST_DEVICE std::array<int64_t, Count> line_offsets(int64_t line, size_t first = 0) const {
    std::array<int64_t, Count> offsets{};
    for (size_t axis = 1; axis < rank; ++axis) {
      const int64_t rest = axis + 1 < rank ? line / sizes[axis] : 0;
      const int64_t position = line - (rest * sizes[axis]);
      for (size_t i = 0; i < Count; ++i) offsets[i] += position * strides[first + i][axis];
      line = rest;
    }
    return offsets;
  }
};

// The one elementwise mechanism. `functor.visit(body)` calls `body` with a function object whose
// `Out operator()(In...) const` fixes the element types; each backend applies it to every position.
// For narrow floats it must give what widening, working in f32 and rounding would, apart from a NaN's
// payload, unless the functor declares kKeepsBits.
template <class Functor>
struct MapParams {
  Functor functor;
  Operands operands;

  void run(Cpu) const;
  void run(Gpu) const;
};

template <class Function, class Out, class... In>
std::index_sequence_for<In...> input_positions(Out (Function::*)(In...) const);

// Hands a backend's Mapper the function object's signature and the positions of its inputs to unpack.
template <template <class, class, class> class Mapper, class Function>
using MapperFor =
    Mapper<Function, decltype(&Function::operator()), decltype(input_positions(&Function::operator()))>;

}  // namespace backreel::detail
