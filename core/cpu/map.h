#pragma once

#include <array>
#include <utility>

#include "cpu/parallel.h"
#include "for_each_kernel.h"
#include "map_kernel.h"

// The CPU side of MapKernel and ForEachKernel. A source file instantiates them for its families.
namespace backreel::detail {
namespace cpu {

template <class Function, class Signature, class Positions>
struct Mapper;

template <class Function, class Out, class... In, size_t... I>
struct Mapper<Function, Out (Function::*)(In...) const, std::index_sequence<I...>> {
  static constexpr size_t kOperands = sizeof...(In) + 1;

  // The function comes by value, so that the compiler knows that no store changes it.
  static void map_run(const Operands& operands, Function function, int64_t length, Out* out,
                      const In*... in) {
    const std::array<int64_t, kOperands> steps{operands.strides[0][0], operands.strides[I + 1][0]...};
    if (steps[0] == 1 && ((steps[I + 1] == 1) && ...)) {
      for (int64_t i = 0; i < length; ++i) out[i] = function(in[i]...);
    } else {
      for (int64_t i = 0; i < length; ++i) out[i * steps[0]] = function(in[i * steps[I + 1]]...);
    }
  }

  static void map(const Operands& operands, const Function& function) {
    parallel_for(operands.elements, grain_for(1), [&](int64_t begin, int64_t end) {
      const int64_t width = operands.sizes[0];
      int64_t column = begin % width;
      for (int64_t line = begin / width; begin < end; ++line, column = 0) {
        const int64_t length = std::min(width - column, end - begin);
        std::array<int64_t, kOperands> offsets = operands.line_offsets<kOperands>(line);
        for (size_t i = 0; i < kOperands; ++i) offsets[i] += column * operands.strides[i][0];
        map_run(operands, function, length, static_cast<Out*>(operands.data[0]) + offsets[0],
                static_cast<const In*>(operands.data[I + 1]) + offsets[I + 1]...);
        begin += length;
      }
    });
  }
};

}  // namespace cpu

template <class Family>
void MapKernel<Family>::run(Cpu /*cpu*/) const {
  family.visit([this]<class Function>(const Function& function) {
    MapperFor<cpu::Mapper, Function>::map(operands, function);
  });
}

template <class Family>
void ForEachKernel<Family>::run(Cpu /*cpu*/) const {
  family.visit([this](const auto& function) { cpu::parallel_for_each(count, 2, function); });
}

}  // namespace backreel::detail
