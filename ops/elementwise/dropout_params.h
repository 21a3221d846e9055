#pragma once

#include "core/kernels/convert.h"
#include "core/kernels/philox.h"
#include "core/kernels/visit_dtype.h"

namespace backreel::detail {

// For ForEachParams. Each index takes one Philox block, and a dense element for each of its words.
struct Dropout {
  static constexpr int64_t kBlockSize = std::tuple_size_v<PhiloxBlock>;

  DType dtype;
  const void* in;
  void* out;  // May be `in`.
  int64_t elements;
  const int64_t* key;
  uint64_t threshold;  // An element is dropped if its word is below this.
  double scale;

  template <class T>
  struct Function;
  void visit(const auto& body) const {
    visit_float(dtype, [&]<class T>() { body(Function<T>{*this}); });
  }
};

template <class T>
struct Dropout::Function : Dropout {
  BACKREEL_HOST_DEVICE void operator()(int64_t block) const {
    using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
    const PhiloxBlock words = philox(*key, block, 0);
    for (int64_t i = 0; i < kBlockSize; ++i) {
      const int64_t position = (block * kBlockSize) + i;
      if (position >= elements) return;
      const Wide<T> scaled = widen(static_cast<const T*>(in)[position]) * static_cast<Wide<T>>(scale);
      // A mask, since a CPU could never predict the branch.
      const Bits kept = bits_as<Bits>(scaled) & -static_cast<Bits>(words[i] >= threshold);
      static_cast<T*>(out)[position] = convert<T>(bits_as<Wide<T>>(kept));
    }
  }
};

}  // namespace backreel::detail
