#include "cuda/primitives/divisor.h"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/sort.cuh"
#include "ops/indexing/gather_params.h"

// Runs are sorted by destination, and that list is cut into chunks of one length, so a common destination
// costs no more than rare ones. A thread sums one cell of one chunk. A destination that crosses chunks leaves
// a part in each, and a second launch adds those in order.
namespace backreel::detail {
namespace {

using namespace gpu;

constexpr int kChunk = 16;

template <class T>
struct PlaceDistinctRuns {
  ScatterAddParams params;

  __device__ void operator()(int64_t i) const {
    const int64_t length = params.picking.run_length();
    const int64_t destination = (params.picking.table_run(i / length) * length) + (i % length);
    const T term = static_cast<const T*>(params.picked)[i];
    if (NarrowFloat<T> && params.table_dtype == params.dtype) {
      static_cast<T*>(params.table)[destination] = term;
    } else {
      static_cast<Wide<T>*>(params.table)[destination] += widen(term);
    }
  }
};

struct DestinationOfRun {
  Picking picking;

  __device__ int64_t operator()(int64_t run) const { return picking.table_run(run); }
};

template <class T, int Count>
struct Chunks {
  using Sums = Pack<Wide<T>, Count>;

  const T* picked;
  void* table;
  bool table_is_wide;
  SortedItems runs;
  int64_t cells;
  Divisor by_cells;
  // By chunk and cell: the part of a destination that began earlier, and of one that begins here and goes on.
  Sums* continued;
  Sums* begun;

  // No destination is negative.
  __device__ int64_t destination_at(int64_t position) const {
    return position >= 0 && position < runs.count ? static_cast<int64_t>(runs.keys[position]) : -1;
  }

  __device__ void finish(int64_t destination, int64_t cell, Sums sums) const {
    const int64_t at = (destination * cells) + cell;
    if (!table_is_wide) return store_rounded(static_cast<T*>(table) + (at * Count), sums);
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
    const int64_t first = this->by_cells.quotient(i) * kChunk;
    const int64_t cell = this->by_cells.remainder(i);
    Pack<T, Count> terms[kChunk];
    int64_t destinations[kChunk + 1];
#pragma unroll
    for (int n = 0; n <= kChunk; ++n) destinations[n] = this->destination_at(first + n);
#pragma unroll
    for (int n = 0; n < kChunk; ++n) {
      const int64_t run = this->runs.items[std::min(first + n, this->runs.count - 1)];
      terms[n] = reinterpret_cast<const Pack<T, Count>*>(this->picked)[(run * this->cells) + cell];
    }

    bool began_earlier = this->destination_at(first - 1) == destinations[0];
    typename SumChunks::Sums sums{};
#pragma unroll
    for (int n = 0; n < kChunk; ++n) {
      if (destinations[n] < 0) return;
      this->add(sums, terms[n]);
      if (destinations[n + 1] == destinations[n]) continue;
      began_earlier ? void(this->continued[i] = sums) : this->finish(destinations[n], cell, sums);
      began_earlier = false;
      sums = {};
    }
    (began_earlier ? this->continued : this->begun)[i] = sums;
  }
};

template <class T, int Count>
struct JoinChunks : Chunks<T, Count> {
  __device__ void operator()(int64_t i) const {
    const int64_t chunk = this->by_cells.quotient(i);
    const int64_t next = (chunk + 1) * kChunk;
    const int64_t destination = this->destination_at(next);
    const bool begins_here_and_goes_on = destination >= 0 && this->destination_at(next - 1) == destination &&
                                         this->destination_at(next - kChunk - 1) != destination;
    if (!begins_here_and_goes_on) return;
    const int64_t end = partition_point(chunk + 2, divide_up(this->runs.count, kChunk), [&](int64_t later) {
      return this->destination_at(later * kChunk) == destination;
    });
    auto sums = this->begun[i];
#pragma unroll 8
    for (int64_t step = 1; step < end - chunk; ++step)
      this->add(sums, this->continued[i + (step * this->cells)]);
    this->finish(destination, this->by_cells.remainder(i), sums);
  }
};

StableSort sort_by_destination(Gpu device, const Picking& picking) {
  if (picking.runs() == picking.picks && picking.run_length() == picking.inner) {
    return {device, picking.runs(), picking.indices};
  }
  return {device, picking.runs(), picking.runs() / picking.picks * picking.indices.limit,
          DestinationOfRun{picking}};
}

}  // namespace

void ScatterAddParams::run(Gpu device) const {
  const int64_t length = picking.run_length();
  if (distinct) {
    return visit(
        [&]<class T>() { launch_for_each(device, picking.runs() * length, PlaceDistinctRuns<T>{*this}); });
  }
  const StableSort by_destination = sort_by_destination(device, picking);
  const bool has_packs = length * element_size(dtype) % kPackBytes == 0 && is_aligned(picked);
  const auto sum_chunks = [&]<class T, int Count>() {
    const int64_t cells = length / Count;
    const int64_t threads = divide_up(picking.runs(), kChunk) * cells;
    const Scratch<Pack<Wide<T>, Count>> parts(device, 2 * threads);
    const Chunks<T, Count> chunks{.picked = static_cast<const T*>(picked),
                                  .table = table,
                                  .table_is_wide = table_dtype == dtype_of<Wide<T>>(),
                                  .runs = by_destination.sorted(),
                                  .cells = cells,
                                  .by_cells = Divisor(cells),
                                  .continued = parts.data(),
                                  .begun = parts.data() + threads};
    launch_for_each(device, threads, SumChunks<T, Count>{chunks});
    launch_for_each(device, threads - cells, JoinChunks<T, Count>{chunks});
  };
  dtype == i64 ? sum_chunks.template operator()<int64_t, 1>() : visit_cells(dtype, has_packs, sum_chunks);
}

}  // namespace backreel::detail
