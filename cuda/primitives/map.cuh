#pragma once

#include <algorithm>

#include "core/kernels/for_each_params.h"
#include "core/kernels/map_params.h"
#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"

// The GPU side of MapParams and ForEachParams. A source file instantiates them for its families.
namespace backreel::detail {
namespace gpu {

template <class Function, class Signature, class Positions>
struct Mapper;

// A thread takes one short run along axis 0. Each operand moves as a pack if its layout allows, and
// element by element if not, so one strided or broadcast input does not slow the others.
template <class Function, class Out, class... In, size_t... I>
struct Mapper<Function, Out (Function::*)(In...) const, std::index_sequence<I...>> {
  static constexpr size_t kOperands = sizeof...(In) + 1;
  static constexpr int kRun = kPackBytes / std::max({size_t{2}, sizeof(Out), sizeof(In)...});

  Function function;
  Operands operands;
  int64_t runs_per_line;
  Divisor by_runs_per_line;
  std::array<bool, kOperands> packs;

  static void map(Gpu device, const Operands& operands, const Function& function) {
    const int64_t runs_per_line = divide_up(operands.sizes[0], kRun);
    const Mapper mapper{function,
                        operands,
                        runs_per_line,
                        Divisor(runs_per_line),
                        {has_packs<Out>(operands, 0), has_packs<In>(operands, I + 1)...}};
    launch_for_each(device, operands.elements / operands.sizes[0] * runs_per_line, mapper);
  }

  template <class T>
  static bool has_packs(const Operands& operands, size_t operand) {
    const Operands::Axes& strides = operands.strides[operand];
    return strides[0] == 1 && is_aligned(operands.data[operand], kRun * sizeof(T)) &&
           std::all_of(&strides[1], &strides[0] + operands.rank,
                       [](int64_t step) { return step % kRun == 0; });
  }

  __device__ void operator()(int64_t run) const {
    const int64_t line = operands.rank == 1 ? 0 : by_runs_per_line.quotient(run);
    const int64_t column = (run - (line * runs_per_line)) * kRun;
    const auto length = static_cast<int>(std::min<int64_t>(operands.sizes[0] - column, kRun));
    std::array<int64_t, kOperands> offsets = operands.line_offsets<kOperands>(line);
    for (size_t i = 0; i < kOperands; ++i) offsets[i] += column * operands.strides[i][0];
    store(offsets[0], length, apply(load<In>(I + 1, offsets[I + 1], length)...));
  }

  __device__ Pack<Out, kRun> apply(const Pack<In, kRun>&... in) const {
    Pack<Out, kRun> out;
#pragma unroll
    for (int i = 0; i < kRun; ++i) out[i] = function(in[i]...);
    return out;
  }

  // A short run is padded with its first element.
  template <class T>
  __device__ Pack<T, kRun> load(size_t operand, int64_t offset, int length) const {
    const T* first = static_cast<const T*>(operands.data[operand]) + offset;
    if (packs[operand] && length == kRun) return load_once<T, kRun>(first);
    Pack<T, kRun> pack;
#pragma unroll
    for (int i = 0; i < kRun; ++i) pack[i] = first[i < length ? i * operands.strides[operand][0] : 0];
    return pack;
  }

  __device__ void store(int64_t offset, int length, const Pack<Out, kRun>& pack) const {
    Out* first = static_cast<Out*>(operands.data[0]) + offset;
    if (packs[0] && length == kRun) {
      *reinterpret_cast<Pack<Out, kRun>*>(first) = pack;
      return;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < length) first[i * operands.strides[0][0]] = pack[i];
    }
  }
};

}  // namespace gpu

template <class Family>
void MapParams<Family>::run(Gpu device) const {
  family.visit([&]<class Function>(const Function& function) {
    MapperFor<gpu::Mapper, Function>::map(device, operands, function);
  });
}

template <class Family>
void ForEachParams<Family>::run(Gpu device) const {
  family.visit([&](const auto& function) { gpu::launch_for_each(device, count, function); });
}

}  // namespace backreel::detail
