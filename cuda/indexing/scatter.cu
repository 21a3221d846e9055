#include "cuda/primitives/divisor.h"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/sort.cuh"
#include "ops/indexing/gather_params.h"

// A segmented reduction. Slices are sorted by destination, and the list is split into equal chunks, so a
// frequent destination costs no more than rare ones. A thread sums one vector of columns over one chunk. A
// destination that spans chunks leaves a partial sum in each, and a second launch adds those in order.
namespace backreel::detail {
namespace {

using namespace gpu;

// A thread loads this many terms at once. More would cost it the registers that let other threads do so.
constexpr int kBatch = 4;

// Long chunks leave fewer partial sums, and short ones more threads. The length sets the order of the sums,
// so it must not depend on the terms' alignment.
int64_t chunk_length(size_t bytes) {
  constexpr int64_t kUnit = 16, kBytesPerUnit = 128 << 20;
  static_assert(kUnit % kBatch == 0);
  return kUnit * std::clamp<int64_t>(bytes / kBytesPerUnit, 1, 16);
}

template <class T>
struct ScatterDistinct {
  ScatterAddParams params;

  __device__ void operator()(int64_t i) const {
    const int64_t slice_size = params.map.slice_size();
    const int64_t destination = (params.map.table_slice(i / slice_size) * slice_size) + (i % slice_size);
    const T term = static_cast<const T*>(params.gathered)[i];
    if (NarrowFloat<T> && params.table_dtype == params.dtype) {
      T& sum = static_cast<T*>(params.table)[destination];
      sum = convert<T>(widen(sum) + widen(term));
    } else {
      static_cast<Wide<T>*>(params.table)[destination] += widen(term);
    }
  }
};

struct DestinationOf {
  GatherMap map;

  __device__ int64_t operator()(int64_t slice) const { return map.table_slice(slice); }
};

// Padding is sorted to the end.
struct PaddedDestinationOf {
  BoundedIndices indices;

  __device__ int64_t operator()(int64_t slice) const {
    return indices.values[slice] < 0 ? indices.limit : indices.values[slice];
  }
};

template <class T, int Count>
struct Chunks {
  using Sums = Pack<Wide<T>, Count>;

  const T* gathered;
  void* table;
  bool table_is_wide;
  SortedItems slices;
  int64_t destinations;
  int64_t length;
  int64_t vectors;
  Divisor by_vectors;
  // [chunks, vectors]: partial sums of the segments that cross a chunk's start, and that cross only its end.
  Sums* head_sums;
  Sums* tail_sums;

  // It is -1 for padding, and outside the list.
  __device__ int64_t destination_at(int64_t position) const {
    const auto key =
        position >= 0 && position < slices.count ? static_cast<int64_t>(slices.keys[position]) : -1;
    return key < destinations ? key : -1;
  }

  __device__ void store_sums(int64_t destination, int64_t vector, Sums sums) const {
    const int64_t at = (destination * vectors) + vector;
    if (!table_is_wide) {
      add(sums, Pack<T, Count>(static_cast<const Pack<T, Count>*>(table)[at]));
      return store_rounded(static_cast<T*>(table) + (at * Count), sums);
    }
    add(sums, static_cast<const Sums*>(table)[at]);
    static_cast<Sums*>(table)[at] = sums;
  }

  static __device__ void add(Sums& sums, const auto& terms) {
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] += widen(terms[i]);
  }
};

template <class T, int Count>
struct SumChunks : Chunks<T, Count> {
  __device__ void operator()(int64_t i) const {
    const int64_t begin = this->by_vectors.quotient(i) * this->length;
    const int64_t vector = this->by_vectors.remainder(i);
    bool began_earlier = this->destination_at(begin - 1) == this->destination_at(begin);
    typename SumChunks::Sums sums{};
#pragma unroll 1
    for (int64_t first = begin; first < begin + this->length; first += kBatch) {
      Pack<T, Count> terms[kBatch];
      int64_t destinations[kBatch + 1];
#pragma unroll
      for (int n = 0; n <= kBatch; ++n) destinations[n] = this->destination_at(first + n);
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const int64_t slice = this->slices.items[std::min(first + n, this->slices.count - 1)];
        if (destinations[n] < 0) continue;
        terms[n] = reinterpret_cast<const Pack<T, Count>*>(this->gathered)[(slice * this->vectors) + vector];
      }
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        if (destinations[n] < 0) return;
        this->add(sums, terms[n]);
        if (destinations[n + 1] == destinations[n]) continue;
        began_earlier ? void(this->head_sums[i] = sums) : this->store_sums(destinations[n], vector, sums);
        began_earlier = false;
        sums = {};
      }
    }
    (began_earlier ? this->head_sums : this->tail_sums)[i] = sums;
  }
};

template <class T, int Count>
struct JoinChunks : Chunks<T, Count> {
  __device__ void operator()(int64_t i) const {
    const int64_t chunk = this->by_vectors.quotient(i);
    const int64_t next = (chunk + 1) * this->length;
    const int64_t destination = this->destination_at(next);
    const bool begins_here_and_goes_on = destination >= 0 && this->destination_at(next - 1) == destination &&
                                         this->destination_at(next - this->length - 1) != destination;
    if (!begins_here_and_goes_on) return;
    const int64_t end = partition_point(
        chunk + 2, divide_up(this->slices.count, this->length),
        [&](int64_t later) { return this->destination_at(later * this->length) == destination; });
    auto sums = this->tail_sums[i];
#pragma unroll 8
    for (int64_t step = 1; step < end - chunk; ++step) {
      this->add(sums, this->head_sums[i + (step * this->vectors)]);
    }
    this->store_sums(destination, this->by_vectors.remainder(i), sums);
  }
};

StableSort sort_by_destination(Gpu device, const GatherMap& map, bool has_padding) {
  if (has_padding) return {device, map.slices(), map.indices.limit + 1, PaddedDestinationOf{map.indices}};
  if (map.slices() == map.length && map.slice_size() == map.inner) {
    return {device, map.slices(), map.indices};
  }
  return {device, map.slices(), map.table_slices(), DestinationOf{map}};
}

}  // namespace

void ScatterAddParams::run(Gpu device) const {
  const int64_t slice_size = map.slice_size();
  if (distinct) {
    return visit(
        [&]<class T>() { launch_for_each(device, map.slices() * slice_size, ScatterDistinct<T>{*this}); });
  }
  const StableSort by_destination = sort_by_destination(device, map, has_padding);
  const bool has_packs = slice_size * element_size(dtype) % kPackBytes == 0 && is_aligned(gathered);
  const auto sum_chunks = [&]<class T, int Count>() {
    const int64_t vectors = slice_size / Count;
    const int64_t length = chunk_length(map.slices() * slice_size * element_size(dtype));
    const int64_t threads = divide_up(map.slices(), length) * vectors;
    const Scratch<Pack<Wide<T>, Count>> parts(device, 2 * threads);
    const Chunks<T, Count> chunks{.gathered = static_cast<const T*>(gathered),
                                  .table = table,
                                  .table_is_wide = table_dtype == dtype_of<Wide<T>>(),
                                  .slices = by_destination.sorted(),
                                  .destinations = map.table_slices(),
                                  .length = length,
                                  .vectors = vectors,
                                  .by_vectors = Divisor(vectors),
                                  .head_sums = parts.data(),
                                  .tail_sums = parts.data() + threads};
    launch_for_each(device, threads, SumChunks<T, Count>{chunks});
    launch_for_each(device, threads - vectors, JoinChunks<T, Count>{chunks});
  };
  dtype == i64 ? sum_chunks.template operator()<int64_t, 1>()
               : visit_vector_width(dtype, has_packs, sum_chunks);
}

}  // namespace backreel::detail
