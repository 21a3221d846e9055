// This must not compile. The compiler must give each error that a comment here names, and point to its line.
#include "cuda/primitives/sm90/wgmma.cuh"

using namespace backreel;
using namespace backreel::detail::gpu;

template <class T>
using KMajor = ptx::SwizzledOperand<TmaTile<T, 64>, ptx::Major::k>;

// An operand of one's own, which no constraint guards.
struct Bytes {
  using Element = int8_t;
  static constexpr ptx::Major kOrder = ptx::Major::k;
  __device__ uint64_t descriptor(int /*slice*/) const { return 0; }
};

__global__ void misuse() {
  ptx::Accumulator<64> d;
  const KMajor<Half> half{};
  TmaTile<double, 64> tile;                                       // error: constraint
  ptx::InterleavedOperand<Float8E4M3, 64> interleaved;            // error: constraint
  ptx::round_pair<float>(0, 0);                                   // error: round_pair
  ptx::subtract_pairs<int16_t>(0, 0);                             // error: subtract_pairs
  ptx::mma_sync<double>(d, {}, 0, 0);                             // error: mma_sync has no instruction
  ptx::wgmma<64>(d, Bytes{}, Bytes{}, 0, true);                   // error: wgmma has no instruction
  ptx::wgmma<64>(d, half, KMajor<BFloat16>{}, 0, true);           // error: must have one type
  ptx::wgmma<20>(d, half, half, 0, true);                         // error: a multiple of 16
  ptx::wgmma<128>(d, half, half, 0, true);                        // error: accumulator is too small
  ptx::SwizzledOperand<TmaTile<float, 32>, ptx::Major::mn> tf32;  // error: must be K-major
  ptx::SwizzledOperand<TmaTile<Half, 40>, ptx::Major::mn> odd;    // error: whole slices
}
