#include "cuda/primitives/sort.cuh"

#include "cuda/primitives/divisor.h"
#include "cuda/topk/plan.h"
#include "ops/topk/sort_params.h"

// Short rows of floats are a top-k of all their elements. Otherwise one radix sort orders the elements of
// all rows by value, and a second, which keeps that order, brings each row together again.
namespace backreel::detail {
namespace {

using namespace gpu;

template <class T>
struct KeyOfValue {
  SortParams params;

  __device__ uint64_t operator()(int64_t offset) const { return params.key_at<T>(offset); }
};

struct RowOf {
  const int64_t* offsets;
  Divisor by_length;

  __device__ int64_t operator()(int64_t rank) const { return by_length.quotient(offsets[rank]); }
};

struct StoreIndex {
  const int64_t* offsets;
  const int64_t* ranks;  // Null for a single row.
  Divisor by_length;
  int64_t* indices;

  __device__ void operator()(int64_t i) const {
    indices[i] = by_length.remainder(offsets[ranks == nullptr ? i : ranks[i]]);
  }
};

void store_by_row(Gpu device, const SortParams& params, const SortedItems& by_value) {
  const Divisor by_length(params.length);
  const auto store = [&](const int64_t* ranks) {
    launch_for_each(device, by_value.count, StoreIndex{by_value.items, ranks, by_length, params.indices});
  };
  if (params.rows == 1) return store(nullptr);
  const StableSort by_row(device, by_value.count, params.rows, RowOf{by_value.items, by_length});
  store(by_row.sorted().items);
}

}  // namespace

void SortParams::run(Gpu device) const {
  if (is_floating_point(dtype) && length <= topk::kMaxShortRowLength) {
    return TopKParams{.dtype = dtype,
                      .scores = values,
                      .outer = rows,
                      .length = length,
                      .inner = 1,
                      .outer_stride = length,
                      .k = length,
                      .largest = descending,
                      .sorted = true,
                      .out_dtype = i64,
                      .out = indices}
        .run(device);
  }
  visit_number(dtype, [&]<class T>() {
    const StableSort by_value(device, rows * length, StableSort::KeyBits{key_bits()}, KeyOfValue<T>{*this});
    store_by_row(device, *this, by_value.sorted());
  });
}

}  // namespace backreel::detail
