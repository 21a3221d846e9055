#include "cuda/primitives/counting_sort.cuh"
#include "cuda/primitives/divisor.h"
#include "cuda/primitives/map.cuh"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/rows.cuh"
#include "cuda/primitives/sort.cuh"
#include "ops/moe/routing_params.h"

namespace backreel::detail {
namespace {

using namespace gpu;

struct KeyOfSlot {
  ExpertIds experts;

  __device__ int64_t operator()(int64_t slot) const { return experts[slot]; }
};

// After the radix sort, thread i handles row i and expert i.
struct StoreRowsAndSizes {
  RoutingParams params;
  SortedItems slots;

  __device__ void operator()(int64_t i) const {
    if (i < slots.count) params.place(slots.items[i], slots.keys[i], i);
    if (i < params.experts.ids.limit) params.set_size(i, {slots.count_below(i), slots.count_below(i + 1)});
  }
};

// A thread takes two vectors of one token, half a row apart, and loops over the token's choices. With one it
// would spend as many instructions on the rows and weights as on the sums, and fall behind memory.
template <class T, int Count>
struct UnpermuteVectors {
  static constexpr int kVectors = 2;
  using Values = Pack<Wide<T>, Count>;

  UnpermuteTokensParams params;
  int64_t threads_per_token;
  Divisor by_threads;

  __device__ void operator()(int64_t i) const {
    const int64_t token = by_threads.quotient(i);
    const int64_t first = (i - (token * threads_per_token)) * Count;
    const int64_t second = first + (threads_per_token * Count);
    const int64_t columns[kVectors] = {first, second < params.width ? second : first};

    Values sums[kVectors] = {};
    const int64_t choices = params.slots.choices;
    for (int64_t choice = 0; choice < choices; choice += kBatch) {
      add_batch((token * choices) + choice, choices - choice, columns, sums);
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int64_t index = (token * params.width) + columns[v];
      if (params.addend != nullptr) {
        add(1, load_cs<T, Count>(static_cast<const T*>(params.addend) + index), sums[v]);
      }
      T* out = static_cast<T*>(params.out) + index;
      if constexpr (sizeof(Pack<T, Count>) == sizeof(uint4)) {
        // The compiler would split a plain store into words here.
        __stwb(reinterpret_cast<uint4*>(out), bits_as<uint4>(rounded<T>(sums[v])));
      } else {
        store_rounded(out, sums[v]);
      }
    }
  }

 private:
  static constexpr int kBatch = 4;

  static __device__ void add(Wide<T> weight, const Pack<T, Count>& terms, Values& sums) {
    const Values values = widened(terms);
#pragma unroll
    for (int j = 0; j < Count; ++j) sums[j] = fma(weight, values[j], sums[j]);
  }

  // All its loads are in flight before the first is used.
  __device__ void add_batch(int64_t slot, int64_t count, const int64_t (&columns)[kVectors],
                            Values (&sums)[kVectors]) const {
    using Bits = std::conditional_t<sizeof(Pack<T, Count>) == sizeof(uint4), uint4, Pack<T, Count>>;
    int64_t rows[kBatch];
    Wide<T> weights[kBatch];
    Bits terms[kBatch][kVectors];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      rows[k] = k < count ? params.slots.row_of[slot + k] : -1;
      weights[k] = k < count ? params.slots.weight<T>(slot + k) : 0;
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const T* const row = static_cast<const T*>(params.rows) + (rows[k] * params.width);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        terms[k][v] = rows[k] >= 0 ? bits_as<Bits>(load_cs<T, Count>(row + columns[v])) : Bits{};
      }
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        add(rows[k] >= 0 ? weights[k] : 0, bits_as<Pack<T, Count>>(terms[k][v]), sums[v]);
      }
    }
  }
};

}  // namespace

void RoutingParams::run(Gpu device) const {
  if (counting_sort::supports(count, experts.key_limit())) {
    return counting_sort::launch(device, experts, experts.key_limit(), count, *this);
  }
  const StableSort by_expert(device, count, experts.key_limit(), KeyOfSlot{experts});
  launch_for_each(device, std::max(count, experts.ids.limit), StoreRowsAndSizes{*this, by_expert.sorted()});
}

void UnpermuteTokensParams::run(Gpu device) const {
  visit_vector_width(dtype, width * element_size(dtype) % kPackBytes == 0, [&]<class T, int Count>() {
    using Vectors = UnpermuteVectors<T, Count>;
    const int64_t threads = divide_up(width / Count, Vectors::kVectors);
    launch_for_each(device, tokens * threads, Vectors{*this, threads, Divisor(threads)});
  });
}

template void RowParams<PermuteTokens>::run(Gpu) const;

template void ForEachParams<ZeroEmptySlots>::run(Gpu) const;

}  // namespace backreel::detail
