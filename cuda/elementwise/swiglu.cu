#include "cuda/primitives/map.cuh"
#include "ops/elementwise/swiglu_params.h"

namespace backreel::detail {
namespace {

using namespace gpu;

// A thread takes one vector of one row.
template <class T, int Count>
struct Differentiate {
  SwigluGradientParams params;
  Divisor by_vectors_per_row;

  __device__ void operator()(int64_t vector) const {
    const int64_t row = by_vectors_per_row.quotient(vector);
    const int64_t column = by_vectors_per_row.remainder(vector) * Count;
    const auto dy = load_widened<Count>(params.grad_output.at<const T>(row, column));
    const auto gate = load_widened<Count>(params.gate.at<const T>(row, column));
    const auto up = load_widened<Count>(params.up.at<const T>(row, column));
    Pack<Wide<T>, Count> grad_gate, grad_up;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const auto grads = SwigluGradientParams::gradients(dy[i], gate[i], up[i]);
      grad_gate[i] = grads.of_gate;
      grad_up[i] = grads.of_up;
    }
    store_rounded(params.grad_gate.at<T>(row, column), grad_gate);
    store_rounded(params.grad_up.at<T>(row, column), grad_up);
  }
};

}  // namespace

template void MapParams<Swiglu>::run(Gpu) const;

void SwigluGradientParams::run(Gpu device) const {
  const auto pack = static_cast<int64_t>(kPackBytes / element_size(dtype));
  bool has_packs = width % pack == 0;
  for (const Rows& matrix : {grad_output, gate, up, grad_gate, grad_up}) {
    has_packs = has_packs && is_aligned(matrix.data) && (rows == 1 || matrix.stride % pack == 0);
  }
  visit_vector_width(dtype, has_packs, [&]<class T, int Count>() {
    launch_for_each(device, rows * (width / Count), Differentiate<T, Count>{*this, Divisor(width / Count)});
  });
}

}  // namespace backreel::detail
