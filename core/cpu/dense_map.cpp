#include "core/cpu/dense_map.h"

#include <algorithm>

#include "core/cpu/parallel.h"
#include "core/cpu/vectorised.h"
#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"

namespace backreel::detail::cpu {
namespace {

constexpr int64_t kBlock = 512;
// Shorter lines are gathered into blocks, to save a call of the loop for each.
constexpr int64_t kMinDirectLine = 128;
constexpr int64_t kMinCopied = 8;  // For fewer elements a call costs more than a loop.

template <class To, class From>
void conversion_loop(const void* /*function*/, const DenseMap::Arrays& arrays, int64_t length) {
  vectorised([to = static_cast<To*>(arrays[0]), from = static_cast<const From*>(arrays[1]), length] {
    BACKREEL_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < length; ++i) to[i] = convert<To>(from[i]);
  });
}

bool converts(DType in_loop, DType stored) {
  return in_loop != stored && element_size(in_loop) == 4 && element_size(stored) < 4;
}

// Presents one operand to the loop as a dense array, by gathering and converting blocks where it must.
class StagedOperand {
 public:
  void set_up(const Operands& operands, size_t index, DType in_loop, DType stored) {
    operands_ = &operands;
    index_ = index;
    converts_ = converts(in_loop, stored);
    if (converts_) convert_ = (index == 0 ? conversion(stored, f32) : conversion(f32, stored)).loop;
    stored_ = converts_ ? stored : in_loop;
    is_flat_ = is_flat(operands, index);
    is_strided_ = !is_flat_ && (operands.strides[index][0] != 1 || operands.sizes[0] < kMinDirectLine);
  }

  bool needs_blocks() const { return converts_ || is_strided_; }

  void* input(int64_t begin, int64_t length) {
    if (is_strided_) visit_bits(stored_, [&]<class Bits>() { move<Bits, true>(begin, length); });
    if (!converts_) return as_stored(begin);
    convert_(nullptr, {wide_.data(), as_stored(begin)}, length);
    return wide_.data();
  }

  void* output(int64_t begin) { return converts_ ? wide_.data() : as_stored(begin); }

  void finish_output(int64_t begin, int64_t length) {
    if (converts_) convert_(nullptr, {as_stored(begin), wide_.data()}, length);
    if (is_strided_) visit_bits(stored_, [&]<class Bits>() { move<Bits, false>(begin, length); });
  }

  // Whether it is contiguous across all axes.
  static bool is_flat(const Operands& operands, size_t index) {
    int64_t step = 1;
    for (size_t axis = 0; axis < operands.rank; step *= operands.sizes[axis++]) {
      if (operands.strides[index][axis] != step && operands.sizes[axis] > 1) return false;
    }
    return true;
  }

 private:
  int64_t offset_of(int64_t line, int64_t column) const {
    return operands_->line_offsets<1>(line, index_)[0] + (column * operands_->strides[index_][0]);
  }

  void* as_stored(int64_t begin) {
    if (is_strided_) return gathered_.data();
    const int64_t width = operands_->sizes[0];
    const int64_t offset = is_flat_ ? begin : offset_of(begin / width, begin % width);
    return static_cast<char*>(operands_->data[index_]) + (offset * element_size(stored_));
  }

  // Gathers from the operand to the block, or scatters back.
  template <class Bits, bool Gathers>
  void move(int64_t begin, int64_t length) {
    const int64_t width = operands_->sizes[0];
    const int64_t step = operands_->strides[index_][0];
    auto* block = reinterpret_cast<Bits*>(gathered_.data());
    for (int64_t line = begin / width, column = begin % width; length > 0; ++line, column = 0) {
      Bits* elements = static_cast<Bits*>(operands_->data[index_]) + offset_of(line, column);
      const int64_t count = std::min(width - column, length);
      if constexpr (!Gathers) {
        for (int64_t i = 0; i < count; ++i) elements[i * step] = block[i];
      } else if (step == 0) {
        std::fill_n(block, count, Bits{*elements});
      } else if (step == 1 && count >= kMinCopied) {
        std::copy_n(elements, count, block);
      } else {
        for (int64_t i = 0; i < count; ++i) block[i] = elements[i * step];
      }
      block += count;
      length -= count;
    }
  }

  const Operands* operands_;
  size_t index_;
  DType stored_;
  decltype(DenseMap::loop) convert_;
  bool converts_, is_flat_, is_strided_;
  alignas(64) std::array<std::byte, kBlock * sizeof(double)> gathered_;
  alignas(64) std::array<float, kBlock> wide_;
};

void map_range(const Operands& operands, const DenseMap& map, const DenseMap::DTypes& stored, int64_t begin,
               int64_t end) {
  std::array<StagedOperand, Operands::kMaxCount> staged;
  int64_t max_length = end - begin;
  for (size_t i = 0; i < map.arrays; ++i) {
    staged[i].set_up(operands, i, map.dtypes[i], stored[i]);
    if (staged[i].needs_blocks()) max_length = kBlock;
  }
  const int64_t width = operands.sizes[0];
  while (begin < end) {
    int64_t length = std::min(max_length, end - begin);
    if (width >= kMinDirectLine) length = std::min(length, width - (begin % width));
    DenseMap::Arrays arrays{staged[0].output(begin)};
    for (size_t i = 1; i < map.arrays; ++i) arrays[i] = staged[i].input(begin, length);
    map.loop(map.function, arrays, length);
    staged[0].finish_output(begin, length);
    begin += length;
  }
}

}  // namespace

DenseMap conversion(DType to, DType from) {
  DenseMap map{nullptr, nullptr, 2, {to, from}};
  visit_among<BFloat16, Half, Float8E4M3, Float8E5M2>(to == f32 ? from : to, [&]<class T>() {
    map.loop = to == f32 ? conversion_loop<float, T> : conversion_loop<T, float>;
  });
  return map;
}

void map_operands(const Operands& operands, const DenseMap& map, const DenseMap::DTypes& stored) {
  bool takes_one_call = operands.elements <= grain_for(1);
  for (size_t i = 0; i < map.arrays; ++i) {
    takes_one_call =
        takes_one_call && !converts(map.dtypes[i], stored[i]) && StagedOperand::is_flat(operands, i);
  }
  if (takes_one_call) return map.loop(map.function, operands.data, operands.elements);

  parallel_for(operands.elements, grain_for(1),
               [&](int64_t begin, int64_t end) { map_range(operands, map, stored, begin, end); });
}

}  // namespace backreel::detail::cpu
