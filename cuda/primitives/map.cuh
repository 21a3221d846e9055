#pragma once

#include <algorithm>

#include "core/kernels/for_each_params.h"
#include "core/kernels/map_params.h"
#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"

// The GPU kernels of MapParams and ForEachParams. Each source file instantiates them for its functors.
namespace backreel::detail {
namespace gpu {

// Whether an operand can be read in aligned vectors. Inlined, it would be compiled for each functor.
[[gnu::noinline]] inline bool has_packs(const Operands& operands, size_t operand, int width,
                                        size_t element_bytes) {
  const Operands::Axes& strides = operands.strides[operand];
  return strides[0] == 1 && is_aligned(operands.data[operand], width * element_bytes) &&
         std::all_of(&strides[1], &strides[0] + operands.rank,
                     [&](int64_t step) { return (step & (width - 1)) == 0; });
}

template <class Function, class Signature, class Positions>
struct Mapper;

// A thread takes one vector of adjacent positions along axis 0. Each operand has a vectorized load if its
// layout allows, and scalar loads if not, so one strided or broadcast input does not slow the others.
template <class Function, class Out, class... In, size_t... I>
struct Mapper<Function, Out (Function::*)(In...) const, std::index_sequence<I...>> {
  static constexpr size_t kOperands = sizeof...(In) + 1;
  static constexpr int kVectorWidth = kPackBytes / std::max({size_t{2}, sizeof(Out), sizeof(In)...});

  Function function;
  Operands operands;
  int64_t vectors_per_line;
  Divisor by_vectors_per_line;
  std::array<bool, kOperands> packs;

  static void map(Gpu device, const Operands& operands, const Function& function) {
    const int64_t vectors_per_line = divide_up(operands.sizes[0], kVectorWidth);
    const Mapper mapper{function,
                        operands,
                        vectors_per_line,
                        Divisor(vectors_per_line),
                        {has_packs(operands, 0, kVectorWidth, sizeof(Out)),
                         has_packs(operands, I + 1, kVectorWidth, sizeof(In))...}};
    launch_for_each(device, operands.elements / operands.sizes[0] * vectors_per_line, mapper);
  }

  __device__ void operator()(int64_t vector) const {
    const int64_t line = operands.rank == 1 ? 0 : by_vectors_per_line.quotient(vector);
    const int64_t column = (vector - (line * vectors_per_line)) * kVectorWidth;
    const auto length = static_cast<int>(std::min<int64_t>(operands.sizes[0] - column, kVectorWidth));
    std::array<int64_t, kOperands> offsets = operands.line_offsets<kOperands>(line);
    for (size_t i = 0; i < kOperands; ++i) offsets[i] += column * operands.strides[i][0];
    store(offsets[0], length, apply(load<In>(I + 1, offsets[I + 1], length)...));
  }

  __device__ Pack<Out, kVectorWidth> apply(const Pack<In, kVectorWidth>&... in) const {
    Pack<Out, kVectorWidth> out;
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) out[i] = function(in[i]...);
    return out;
  }

  // A partial vector is padded with its first element.
  template <class T>
  __device__ Pack<T, kVectorWidth> load(size_t operand, int64_t offset, int length) const {
    const T* first = static_cast<const T*>(operands.data[operand]) + offset;
    if (packs[operand] && length == kVectorWidth) return load_cs<T, kVectorWidth>(first);
    Pack<T, kVectorWidth> pack;
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) pack[i] = first[i < length ? i * operands.strides[operand][0] : 0];
    return pack;
  }

  __device__ void store(int64_t offset, int length, const Pack<Out, kVectorWidth>& pack) const {
    Out* first = static_cast<Out*>(operands.data[0]) + offset;
    if (packs[0] && length == kVectorWidth) {
      *reinterpret_cast<Pack<Out, kVectorWidth>*>(first) = pack;
      return;
    }
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) {
      if (i < length) first[i * operands.strides[0][0]] = pack[i];
    }
  }
};

}  // namespace gpu

template <class Functor>
void MapParams<Functor>::run(Gpu device) const {
  functor.visit([&]<class Function>(const Function& function) {
    MapperFor<gpu::Mapper, Function>::map(device, operands, function);
  });
}

template <class Functor>
void ForEachParams<Functor>::run(Gpu device) const {
  functor.visit([&](const auto& function) { gpu::launch_for_each(device, count, function); });
}

}  // namespace backreel::detail
