#pragma once

#include <limits>

#include "core/kernels/convert.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/rows_plan.h"
#include "cuda/primitives/warp.cuh"

// The GPU's teams for RowParams. A row is cut into cells of `Count` elements, dealt to the members in turn.
namespace backreel::detail::gpu::rows {

struct Place {
  int64_t cell;
  int slot;  // The cell's number among those that this thread holds.
  int element;
  int64_t column;

  __device__ explicit operator int64_t() const { return column; }
};

// What all teams share. `Self` has for_each_cell(body), which calls body(cell, slot).
template <class Self, class T, int Count>
class Team {
 public:
  const int64_t width;

  __device__ Team(int64_t width, int size) : width(width), size_(size) {}

  __device__ bool is_leader() const { return member() == 0; }

  template <class Value>
  __device__ void store(void* matrix, int64_t row, const Value& value) const {
    T* out = static_cast<T*>(matrix) + (row * width);
    self().for_each_cell([&](int64_t cell, int slot) {
      Pack<Wide<T>, Count> values;
      for_each_place(cell, slot, [&](Place place) { values[place.element] = value(place); });
      store_rounded(out + (cell * Count), values);
    });
  }

  // A cell is summed in the terms' own type, since a GPU widens to f64 slowly.
  template <class Term>
  __device__ double sum(const Term& term) const {
    double total = 0;
    self().for_each_cell([&](int64_t cell, int slot) {
      decltype(term(Place{})) part = 0;
      for_each_place(cell, slot, [&](Place place) { part += term(place); });
      total += part;
    });
    return combine(total, [](double a, double b) { return a + b; });
  }

  template <class Term>
  __device__ Wide<T> max(const Term& term) const {
    Wide<T> peak = -std::numeric_limits<Wide<T>>::infinity();
    for_each([&](Place place) { peak = fmax(peak, term(place)); });
    return combine(peak, [](Wide<T> a, Wide<T> b) { return fmax(a, b); });
  }

 protected:
  __device__ int size() const { return size_; }
  __device__ int member() const { return threadIdx.x & (size_ - 1); }

  __device__ const T* row_start(const void* matrix, int64_t row) const {
    return static_cast<const T*>(matrix) + (row * width);
  }

  template <class Body>
  __device__ void for_each(const Body& body) const {
    self().for_each_cell([&](int64_t cell, int slot) { for_each_place(cell, slot, body); });
  }

  template <class Body>
  static __device__ void for_each_place(int64_t cell, int slot, const Body& body) {
#pragma unroll
    for (int i = 0; i < Count; ++i) body(Place{cell, slot, i, (cell * Count) + i});
  }

 private:
  __device__ const Self& self() const { return static_cast<const Self&>(*this); }

  // `merge` commutes, so every member ends with the same bits.
  template <class Value, class Merge>
  __device__ Value combine(Value value, const Merge& merge) const {
    if (size_ <= kWarpThreads) return combine_lanes(value, size_, merge);
    __shared__ Value by_warp[kLargestTeam / kWarpThreads];
    value = combine_lanes(value, kWarpThreads, merge);
    __syncthreads();  // The last combine may still be reading.
    if (lane_index() == 0) by_warp[warp_index()] = value;
    __syncthreads();
    const int warps = size_ / kWarpThreads;
    return combine_lanes(by_warp[lane_index() & (warps - 1)], warps, merge);
  }

  template <class Value, class Merge>
  static __device__ Value combine_lanes(Value value, int lanes, const Merge& merge) {
    const unsigned mask = kWholeWarp >> (kWarpThreads - lanes) << (lane_index() & -lanes);
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      value = merge(value, __shfl_xor_sync(mask, value, distance));
    }
    return value;
  }

  int size_;
};

// Asks for all of its rows at once and keeps them in registers, so each is read once.
template <class T, int Packs>
class HoldingTeam : public Team<HoldingTeam<T, Packs>, T, Pack<T>::kCount> {
 public:
  static constexpr int kMaxThreads = kBlockThreads;
  static constexpr int kMinBlocks = Packs == 1 ? 4 : 2;

  struct Row {
    Words<T> packs[Packs];

    __device__ float operator[](Place place) const { return packs[place.slot][place.element]; }
  };

  __device__ HoldingTeam(int64_t width, int size, float* partial_sums)
      : HoldingTeam::Team(width, size), partial_sums_(partial_sums) {}

  template <class Body>
  __device__ void for_each_cell(const Body& body) const {
#pragma unroll
    for (int slot = 0; slot < Packs; ++slot) {
      const int cell = (slot * this->size()) + this->member();
      if (cell < static_cast<int>(this->width) / kCount) body(cell, slot);
    }
  }

  __device__ Row load(const void* matrix, int64_t row) const {
    Row held{};
    const T* first = this->row_start(matrix, row);
    for_each_cell([&](int cell, int slot) { held.packs[slot] = Words<T>::once_at(first + (cell * kCount)); });
    return held;
  }
  __device__ Row load_or_zeros(const void* matrix, int64_t row) const {
    return matrix == nullptr ? Row{} : load(matrix, row);
  }

  template <class Term>
  __device__ void add_to_columns(const Term& term) {
    this->for_each([&](Place place) { column_sums_[place.slot][place.element] += term(place); });
  }

  // The whole block calls it, and hands in one set of sums.
  __device__ void finish_columns() const {
    if (partial_sums_ == nullptr) return;
    __shared__ __align__(16) float by_team[kMaxThreads * Packs * kCount];
    const auto columns = static_cast<int>(this->width);
    float* own = by_team + (threadIdx.x / this->size() * columns);
    this->for_each([&](Place place) { own[place.column] = column_sums_[place.slot][place.element]; });
    __syncthreads();
    const int teams = blockDim.x / this->size();
    for (int column = threadIdx.x; column < columns; column += blockDim.x) {
      float total = 0;
#pragma unroll 8
      for (int team = 0; team < teams; ++team) total += by_team[(team * columns) + column];
      partial_sums_[(blockIdx.x * columns) + column] = total;
    }
  }

 private:
  static constexpr int kCount = Pack<T>::kCount;

  float* partial_sums_;
  float column_sums_[Packs][kCount] = {};
};

// For rows that are too long to hold, or are not whole packs.
template <class T, int Count>
class StreamingTeam : public Team<StreamingTeam<T, Count>, T, Count> {
 public:
  static constexpr int kMaxThreads = kLargestTeam;
  static constexpr int kMinBlocks = 1;

  template <bool MayBeAbsent>
  struct Row {
    const T* elements;

    // The compiler loads a cell once for all its places.
    __device__ Wide<T> operator[](Place place) const {
      const bool is_absent = MayBeAbsent && elements == nullptr;
      if constexpr (Count == 1) {
        return is_absent ? 0 : widen(elements[place.cell]);
      } else {
        return (is_absent ? Words<T>{} : Words<T>::at(elements + (place.cell * Count)))[place.element];
      }
    }
  };

  __device__ StreamingTeam(int64_t width, int size, Wide<T>* partial_sums)
      : StreamingTeam::Team(width, size),
        column_sums_(partial_sums == nullptr ? nullptr : partial_sums + (thread_index() / size * width)) {
    if (column_sums_ != nullptr) this->for_each([&](Place place) { column_sums_[place.column] = 0; });
  }

  template <class Body>
  __device__ void for_each_cell(const Body& body) const {
#pragma unroll(Count == 1 ? 4 : 2)
    for (int64_t cell = this->member(); cell < this->width / Count; cell += this->size()) body(cell, 0);
  }

  __device__ Row<false> load(const void* matrix, int64_t row) const { return {this->row_start(matrix, row)}; }
  __device__ Row<true> load_or_zeros(const void* matrix, int64_t row) const {
    return {matrix == nullptr ? nullptr : this->row_start(matrix, row)};
  }

  template <class Term>
  __device__ void add_to_columns(const Term& term) const {
    if (column_sums_ == nullptr) return;
    auto* sums = reinterpret_cast<Pack<Wide<T>, Count>*>(column_sums_);
    for_each_cell([&](int64_t cell, int slot) {
      Pack<Wide<T>, Count> pack = sums[cell];
      this->for_each_place(cell, slot, [&](Place place) { pack[place.element] += term(place); });
      sums[cell] = pack;
    });
  }

  __device__ void finish_columns() const {}

 private:
  Wide<T>* column_sums_;
};

}  // namespace backreel::detail::gpu::rows
