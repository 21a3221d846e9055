#pragma once

#include <limits>

#include "core/kernels/convert.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/rows_plan.h"
#include "cuda/primitives/warp.cuh"

// The GPU's thread groups for RowParams. A row is split into vectors of `Count` elements, and the thread of
// rank r takes vectors r, r + size, r + 2 size and so on, so that accesses coalesce.
namespace backreel::detail::gpu::rows {

struct Coord {
  int64_t vector;
  int slot;  // The vector's index among this thread's own.
  int element;
  int64_t column;

  __device__ explicit operator int64_t() const { return column; }
};

// f32 weights beside 16-bit rows would not fit in a group's registers, and stay in the cache anyway.
template <int Count>
struct F32Row {
  const void* matrix;
  int64_t first_vector;

  // In this form the compiler sees that each vector is aligned, and merges its loads.
  __device__ float operator[](Coord coord) const {
    const auto* elements = static_cast<const float*>(__builtin_assume_aligned(matrix, kPackBytes));
    return elements[((first_vector + coord.vector) * Count) + coord.element];
  }
};

// The CRTP base. `Self` has for_each_vector(body), which calls body(vector, slot).
template <class Self, class T, int Count>
class ThreadGroup {
 public:
  const int64_t width;

  __device__ ThreadGroup(int64_t width, int size) : width(width), size_(size) {}

  __device__ bool is_leader() const { return thread_rank() == 0; }

  __device__ F32Row<Count> load_f32(const void* matrix, int64_t row) const {
    return {matrix, row * (width / Count)};
  }

  template <class Value>
  __device__ void store(void* matrix, int64_t row, const Value& value) const {
    T* out = static_cast<T*>(matrix) + (row * width);
    self().for_each_vector([&](int64_t vector, int slot) {
      Pack<Wide<T>, Count> values;
      for_each_coord(vector, slot, [&](Coord coord) { values[coord.element] = value(coord); });
      store_rounded(out + (vector * Count), values);
    });
  }

  // A vector is summed in the terms' own type, since a GPU widens to f64 slowly.
  template <class Term>
  __device__ double sum(const Term& term) const {
    double total = 0;
    self().for_each_vector([&](int64_t vector, int slot) {
      decltype(term(Coord{})) part = 0;
      for_each_coord(vector, slot, [&](Coord coord) { part += term(coord); });
      total += part;
    });
    return all_reduce(total, [](double a, double b) { return a + b; });
  }

  template <class Term>
  __device__ Wide<T> max(const Term& term) const {
    Wide<T> largest = -std::numeric_limits<Wide<T>>::infinity();
    for_each([&](Coord coord) { largest = fmax(largest, term(coord)); });
    return all_reduce(largest, [](Wide<T> a, Wide<T> b) { return fmax(a, b); });
  }

 protected:
  __device__ int size() const { return size_; }
  __device__ int thread_rank() const { return threadIdx.x & (size_ - 1); }

  __device__ const T* row_start(const void* matrix, int64_t row) const {
    return static_cast<const T*>(matrix) + (row * width);
  }

  template <class Body>
  __device__ void for_each(const Body& body) const {
    self().for_each_vector([&](int64_t vector, int slot) { for_each_coord(vector, slot, body); });
  }

  template <class Body>
  static __device__ void for_each_coord(int64_t vector, int slot, const Body& body) {
#pragma unroll
    for (int i = 0; i < Count; ++i) body(Coord{vector, slot, i, (vector * Count) + i});
  }

 private:
  __device__ const Self& self() const { return static_cast<const Self&>(*this); }

  // `merge` commutes, so every thread ends with the same bits.
  template <class Value, class Merge>
  __device__ Value all_reduce(Value value, const Merge& merge) const {
    if (size_ <= kWarpThreads) return all_reduce_lanes(value, size_, merge);
    __shared__ Value by_warp[kMaxGroupSize / kWarpThreads];
    value = all_reduce_lanes(value, kWarpThreads, merge);
    __syncthreads();  // The previous all_reduce may still be reading.
    if (lane_index() == 0) by_warp[warp_index()] = value;
    __syncthreads();
    const int warps = size_ / kWarpThreads;
    return all_reduce_lanes(by_warp[lane_index() & (warps - 1)], warps, merge);
  }

  template <class Value, class Merge>
  static __device__ Value all_reduce_lanes(Value value, int lanes, const Merge& merge) {
    const unsigned mask = kFullMask >> (kWarpThreads - lanes) << (lane_index() & -lanes);
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      value = merge(value, __shfl_xor_sync(mask, value, distance));
    }
    return value;
  }

  int size_;
};

// Issues all of a row's loads at once and keeps the row in registers, so that it is read once.
template <class T, int Packs, int SumSets = 1>
class RegisterGroup : public ThreadGroup<RegisterGroup<T, Packs, SumSets>, T, Pack<T>::kCount> {
 public:
  static constexpr int kMaxThreads = kBlockThreads;
  static constexpr int kMinBlocks = Packs * SumSets == 1 ? 4 : 2;

  struct Row {
    RawPack<T> packs[Packs];

    __device__ float operator[](Coord coord) const { return packs[coord.slot][coord.element]; }
  };

  __device__ RegisterGroup(int64_t width, int size, float* partial_sums)
      : RegisterGroup::ThreadGroup(width, size), partial_sums_(partial_sums) {}

  template <class Body>
  __device__ void for_each_vector(const Body& body) const {
#pragma unroll
    for (int slot = 0; slot < Packs; ++slot) {
      const int vector = (slot * this->size()) + this->thread_rank();
      if (vector < static_cast<int>(this->width) / kCount) body(vector, slot);
    }
  }

  __device__ Row load(const void* matrix, int64_t row) const {
    Row loaded{};
    const T* first = this->row_start(matrix, row);
    for_each_vector([&](int i, int slot) { loaded.packs[slot] = RawPack<T>::load_cs(first + (i * kCount)); });
    return loaded;
  }
  __device__ Row load_or_zeros(const void* matrix, int64_t row) const {
    return matrix == nullptr ? Row{} : load(matrix, row);
  }

  template <class Term>
  __device__ void add_to_columns(const Term& term, int set = 0) {
    this->for_each([&](Coord coord) { column_sums_[set][coord.slot][coord.element] += term(coord); });
  }

  // Writes one row of partial sums: the group's own, or those of the whole block, which must then call it.
  __device__ void store_column_sums(bool merges_in_block) const {
    if (partial_sums_ == nullptr) return;
    if constexpr (SumSets == 1) {
      if (merges_in_block) return store_block_sums();
    }
#pragma unroll
    for (int set = 0; set < SumSets; ++set) {
      auto* sums = reinterpret_cast<Pack<float, kCount>*>(partial_sums_ + (set * this->width));
      for_each_vector([&](int vector, int slot) { sums[vector] = column_sums_[set][slot]; });
    }
  }

 private:
  static constexpr int kCount = Pack<T>::kCount;

  __device__ void store_block_sums() const {
    __shared__ __align__(16) float by_group[kMaxThreads * Packs * kCount];
    const auto columns = static_cast<int>(this->width);
    float* own = by_group + (threadIdx.x / this->size() * columns);
    this->for_each([&](Coord coord) { own[coord.column] = column_sums_[0][coord.slot][coord.element]; });
    __syncthreads();
    const int groups = blockDim.x / this->size();
    for (int column = threadIdx.x; column < columns; column += blockDim.x) {
      float total = 0;
#pragma unroll 8
      for (int group = 0; group < groups; ++group) total += by_group[(group * columns) + column];
      partial_sums_[column] = total;
    }
  }

  float* partial_sums_;
  Pack<float, kCount> column_sums_[SumSets][Packs] = {};
};

// Reloads the row in each pass. For rows that do not fit in registers, or are not whole packs.
template <class T, int Count, int SumSets = 1, int MaxThreads = kMaxGroupSize>
class StreamingGroup : public ThreadGroup<StreamingGroup<T, Count, SumSets, MaxThreads>, T, Count> {
 public:
  static constexpr int kMaxThreads = MaxThreads;
  static constexpr int kMinBlocks = 1;

  template <bool MayBeAbsent>
  struct Row {
    const T* elements;

    // The compiler loads a vector once for all its elements.
    __device__ Wide<T> operator[](Coord coord) const {
      const bool is_absent = MayBeAbsent && elements == nullptr;
      if constexpr (Count == 1) {
        return is_absent ? 0 : widen(elements[coord.vector]);
      } else {
        return (is_absent ? RawPack<T>{}
                          : RawPack<T>::load(elements + (coord.vector * Count)))[coord.element];
      }
    }
  };

  __device__ StreamingGroup(int64_t width, int size, Wide<T>* partial_sums)
      : StreamingGroup::ThreadGroup(width, size), column_sums_(partial_sums) {
    if (column_sums_ == nullptr) return;
    for (int set = 0; set < SumSets; ++set) {
      this->for_each([&](Coord coord) { column_sums_[(set * width) + coord.column] = 0; });
    }
  }

  template <class Body>
  __device__ void for_each_vector(const Body& body) const {
#pragma unroll(MaxThreads < kMaxGroupSize ? 1 : Count == 1 ? 4 : 2)
    for (int64_t i = this->thread_rank(); i < this->width / Count; i += this->size()) body(i, 0);
  }

  __device__ Row<false> load(const void* matrix, int64_t row) const { return {this->row_start(matrix, row)}; }
  __device__ Row<true> load_or_zeros(const void* matrix, int64_t row) const {
    return {matrix == nullptr ? nullptr : this->row_start(matrix, row)};
  }

  template <class Term>
  __device__ void add_to_columns(const Term& term, int set = 0) const {
    if (column_sums_ == nullptr) return;
    auto* sums = reinterpret_cast<Pack<Wide<T>, Count>*>(column_sums_ + (set * this->width));
    for_each_vector([&](int64_t vector, int slot) {
      Pack<Wide<T>, Count> pack = sums[vector];
      this->for_each_coord(vector, slot, [&](Coord coord) { pack[coord.element] += term(coord); });
      sums[vector] = pack;
    });
  }

  __device__ void store_column_sums(bool /*merges_in_block*/) const {}

 private:
  Wide<T>* column_sums_;
};

}  // namespace backreel::detail::gpu::rows
