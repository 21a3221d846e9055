#pragma once

#include <utility>

#include "core/cpu/dense_map.h"
#include "core/cpu/parallel.h"
#include "core/cpu/vectorised.h"
#include "core/kernels/copy.h"
#include "core/kernels/for_each_params.h"

// The CPU side of MapParams and ForEachParams. A source file instantiates them for its functors.
namespace backreel::detail {
namespace cpu {

template <class Function, class Signature, class Positions>
struct Mapper;

template <class Function, class Out, class... In, size_t... I>
struct Mapper<Function, Out (Function::*)(In...) const, std::index_sequence<I...>> {
  static constexpr bool kHasF32 = (kIsF32<Out> || ... || kIsF32<In>);
  static constexpr bool kHasNarrowFloats = (NarrowFloat<Out> || ... || NarrowFloat<In>);
  static constexpr size_t kArrays = 1 + sizeof...(In);
  static constexpr DenseMap::DTypes kDTypes{dtype_of<Out>(), dtype_of<In>()...};

  static void map(const Function& function, const DenseMap::Arrays& arrays, int64_t length) {
    BACKREEL_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < length; ++i) {
      static_cast<Out*>(arrays[0])[i] = function(static_cast<const In*>(arrays[I + 1])[i]...);
    }
  }
};

// There are hundreds of these. Internal linkage and `used` spare each a section of its own.
template <class Function>
[[gnu::used]] static void dense_loop(const void* erased, const DenseMap::Arrays& arrays, int64_t length) {
  using Chosen = MapperFor<Mapper, Function>;
  vectorised<Chosen::kHasF32>([function = *static_cast<const Function*>(erased), arrays, length] {
    Chosen::map(function, arrays, length);
  });
}

inline DType widened(DType dtype) {
  return is_floating_point(dtype) && element_size(dtype) < 4 ? f32 : dtype;
}

}  // namespace cpu

// Every functor computes narrow floats in f32, so the loops for f32 serve them too.
template <class Functor>
void MapParams<Functor>::run(Cpu /*cpu*/) const {
  Functor wide = functor;
  cpu::DenseMap::DTypes stored{};
  if constexpr (std::is_same_v<Functor, Cast>) {
    stored = {functor.to, functor.from};
    if (functor.to != functor.from) wide = {cpu::widened(functor.to), cpu::widened(functor.from)};
    if (functor.to != functor.from && wide.to == wide.from && (functor.to == f32 || functor.from == f32)) {
      return cpu::map_operands(operands, cpu::conversion(functor.to, functor.from), stored);
    }
  } else {
    stored.fill(functor.dtype);
    if constexpr (!requires { Functor::kKeepsBits; }) wide.dtype = cpu::widened(functor.dtype);
  }
  wide.visit([&]<class Function>(const Function& function) {
    using Chosen = MapperFor<cpu::Mapper, Function>;
    if constexpr (requires { Functor::kKeepsBits; }) stored = Chosen::kDTypes;
    if constexpr (!Chosen::kHasNarrowFloats || requires { Functor::kKeepsBits; }) {
      cpu::map_operands(operands, {cpu::dense_loop<Function>, &function, Chosen::kArrays, Chosen::kDTypes},
                        stored);
    } else {
      throw_unhandled_dtype(stored[0]);
    }
  });
}

template <class Functor>
void ForEachParams<Functor>::run(Cpu /*cpu*/) const {
  functor.visit([this](const auto& function) { cpu::parallel_for_each(count, 2, function); });
}

}  // namespace backreel::detail
