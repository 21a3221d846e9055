#include <bit>

#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/warp.cuh"
#include "ops/common/kernel_override.h"
#include "ops/common/rank_key.h"
#include "ops/moe/router_params.h"

// A subwarp takes a token. It finds the experts in as many rounds as there are choices: each round's is the
// best of those that rank below the last one.
namespace backreel::detail {
namespace {

using namespace gpu;

constexpr int kThreads = 128;
// Left to choose, ptxas spills in f64.
template <class T>
constexpr int kMinBlocks = sizeof(T) == 8 ? 1 : 10;
// Rows are read and written in vectors of this many elements, where that divides their length.
constexpr int kVector = 4;
// How many logits a lane holds: few for the lowest latency, or many for the fewest shuffles.
constexpr int kFewLogits = 4;
constexpr int kManyLogits = 16;
constexpr int kMaxExpertsInRegisters = kManyLogits * kWarpThreads;

// The group of router_params.h. A spare one, past the last token, takes part in the warp's shuffles but
// calls no function.
struct Subwarp {
  int lanes, rank;
  int64_t token;
  bool is_spare;

  __device__ Subwarp(int lanes, int64_t tokens) : lanes(lanes), rank(threadIdx.x & (lanes - 1)) {
    const int64_t index = thread_index() >> (__ffs(lanes) - 1);
    is_spare = index >= tokens;
    token = is_spare ? tokens - 1 : index;
  }

  template <class Value, class Merge>
  __device__ Value all_reduce(Value value, const Merge& merge) const {
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      if (distance >= lanes) break;
      value = merge(value, __shfl_xor_sync(kFullMask, value, distance));
    }
    return value;
  }

  template <class Key>
  __device__ Key max_key(Key key) const {
    if constexpr (sizeof(Key) == 4) {
      if (lanes == kWarpThreads) return warp_max(key);
    }
    return all_reduce(key, [](Key a, Key b) { return a < b ? b : a; });
  }

  template <class F>
  __device__ void for_each(int64_t count, const F& f) const {
#pragma unroll 1
    for (int64_t i = is_spare ? count : rank; i < count; i += lanes) f(i);
  }

  template <class F>
  __device__ auto max(int64_t count, const F& f) const {
    using W = decltype(f(0));
    W top = kMaskedLogit<W>;
    for_each(count, [&](int64_t i) { top = fmax(top, f(i)); });
    return all_reduce(top, [](W a, W b) { return fmax(a, b); });
  }

  template <class F>
  __device__ auto sum(int64_t count, const F& f) const {
    using W = decltype(f(0));
    double total = 0;
    for_each(count, [&](int64_t i) { total += f(i); });
    return all_reduce(static_cast<W>(total), [](W a, W b) { return a + b; });
  }

  // A lane keeps its first value, which is usually its only one.
  template <int Slot, class F>
  __device__ auto cached(int64_t count, const F& f) const {
    const auto first = rank < count && !is_spare ? f(rank) : 0;
    return [f, first, rank = rank](int64_t i) { return i == rank ? first : f(i); };
  }

  template <class T, class F>
  __device__ void store(T* row, int64_t count, const F& f) const {
    if (count % kVector == 0) {
      for_each(count / kVector, [&](int64_t vector) {
        Pack<Wide<T>, kVector> values;
#pragma unroll
        for (int i = 0; i < kVector; ++i) values[i] = f((vector * kVector) + i);
        store_rounded(row + (vector * kVector), values);
      });
    } else {
      for_each(count, [&](int64_t i) { row[i] = convert<T>(f(i)); });
    }
    __syncwarp();
  }
};

// A group whose indices are each lane's own, for values in registers. The count must be a constant.
struct Registers {
  const Subwarp& subwarp;

  template <class F>
  __device__ __forceinline__ void for_each(int count, const F& f) const {
#pragma unroll
    for (int i = 0; i < count; ++i) f(i);
  }

  template <class F>
  __device__ __forceinline__ float max(int count, const F& f) const {
    float top = kMaskedLogit<float>;
    for_each(count, [&](int i) { top = fmax(top, f(i)); });
    return subwarp.all_reduce(top, [](float a, float b) { return fmax(a, b); });
  }

  template <class F>
  __device__ __forceinline__ float sum(int count, const F& f) const {
    float total = 0;
    for_each(count, [&](int i) { total += f(i); });
    return subwarp.all_reduce(total, [](float a, float b) { return a + b; });
  }
};

// No bias brings a masked expert back. Without one, the logits are ranked instead: they have the scores'
// order, but not the ties that rounding adds.
template <class W>
__device__ W biased_score(const RouteParams& params, const Probability<W>& softmax, W logit, W bias) {
  return logit == kMaskedLogit<W> ? logit : params.score(softmax, logit) + bias;
}

// A branch in the kernel, where a template parameter would triple the kernels.
template <class Body>
__device__ void visit_up_to_f32(DType dtype, const void* elements, const Body& body) {
  if (dtype == bf16) return body(static_cast<const BFloat16*>(elements));
  if (dtype == f16) return body(static_cast<const Half*>(elements));
  body(static_cast<const float*>(elements));
}

// The expert of a lane's i-th value. Vectors are striped over the lanes.
__device__ int expert_of(const Subwarp& subwarp, int i) {
  return ((((i / kVector) * subwarp.lanes) + subwarp.rank) * kVector) + (i % kVector);
}

// Past the row's end it gives masked logits, which lose every tie to a real expert.
template <int Count>
__device__ Pack<float, Count> load_row(const Subwarp& subwarp, DType dtype, const void* matrix, int64_t row,
                                       int width) {
  Pack<float, Count> values;
  visit_up_to_f32(dtype, matrix, [&]<class T>(const T* elements) {
#pragma unroll
    for (int first = 0; first < Count; first += kVector) {
      const int expert = expert_of(subwarp, first);
      const auto vector = load_widened<kVector>(elements + (row * width) + min(expert, width - kVector));
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[first + i] = expert < width ? vector[i] : kMaskedLogit<float>;
    }
  });
  return values;
}

// A Key has the rank key above the inverted expert, so that one comparison also settles ties. 32 bits hold
// both for 16-bit logits without a bias. Lane j keeps choice j.
template <class Key, int Count>
__global__ void __launch_bounds__(kThreads)
    route_in_registers(const __grid_constant__ RouteParams params, int lanes) {
  constexpr uint32_t kExpertMask = kMaxExpertsInRegisters - 1;
  pdl_sync();
  const Subwarp subwarp(lanes, params.tokens);
  const Registers group{subwarp};
  const auto width = static_cast<int>(params.expert_count);
  auto values = load_row<Count>(subwarp, params.dtype, params.logits, subwarp.token, width);
  const auto softmax = params.softmax<float>(group, Count, [&](int i) { return values[i]; });
  if (sizeof(Key) == 8 && params.bias != nullptr) {
    const auto bias = load_row<Count>(subwarp, params.bias_dtype, params.bias, 0, width);
    group.for_each(Count, [&](int i) { values[i] = biased_score(params, softmax, values[i], bias[i]); });
  }
  Key keys[Count];
  group.for_each(Count, [&](int i) {
    const Key key = Key{rank_key(values[i], true)} << (8 * (sizeof(Key) - 4));
    keys[i] = (key | kExpertMask) ^ expert_of(subwarp, i);
  });

  // Subtracting the last key wraps the lower ones around, to above those already taken.
  Key last = 0;
  uint32_t expert = 0;
#pragma unroll 1
  for (int choice = 0; choice < static_cast<int>(params.choices); ++choice) {
    Key best = 0;
    group.for_each(Count, [&](int i) { best = std::max(best, keys[i] - last); });
    last += subwarp.max_key(best);
    if (choice == subwarp.rank) expert = ~static_cast<uint32_t>(last) & kExpertMask;
  }

  const bool has_choice = subwarp.rank < params.choices && !subwarp.is_spare;
  float logit = kMaskedLogit<float>;
  if (has_choice) {
    visit_up_to_f32(params.dtype, params.logits,
                    [&](const auto* logits) { logit = widen(logits[(subwarp.token * width) + expert]); });
  }
  const auto store = [&](int /*i*/, float weight) {
    if (!has_choice) return;
    const int64_t slot = (subwarp.token * params.choices) + subwarp.rank;
    params.experts[slot] = expert;
    static_cast<float*>(params.weights)[slot] = weight;
  };
  params.weigh(group, 1, [logit](int /*i*/) { return logit; }, softmax, store);
}

// For any shape and dtype. Each round reads the row again.
template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks<T>)
    route_plain(const __grid_constant__ RouteParams params, int lanes) {
  using Key = RankKey<Wide<T>>;
  pdl_sync();
  const Subwarp group(lanes, params.tokens);
  const auto logit = params.logit_by_expert<T>(group.token);
  const auto softmax = params.softmax<Wide<T>>(group, params.expert_count, logit);
  const auto ranked = [&](int64_t expert) {
    if (params.bias == nullptr) return logit(expert);
    const Wide<T> bias = params.bias_dtype == params.dtype ? widen(static_cast<const T*>(params.bias)[expert])
                                                           : static_cast<const float*>(params.bias)[expert];
    return biased_score(params, softmax, logit(expert), bias);
  };
  Key last_key = ~Key{0};
  int64_t last_expert = -1;
  for (int64_t choice = 0; choice < params.choices; ++choice) {
    Key best_key = 0;  // Below that of any score.
    int64_t best_expert = 0;
    group.for_each(params.expert_count, [&](int64_t expert) {
      const Key key = rank_key(ranked(expert), true);
      const bool is_left = key < last_key || (key == last_key && expert > last_expert);
      if (is_left && key > best_key) best_key = key, best_expert = expert;
    });
    last_key = group.max_key(best_key);
    last_expert = group.all_reduce(best_key == last_key ? best_expert : params.expert_count,
                                   [](int64_t a, int64_t b) { return a < b ? a : b; });
    group.for_each(
        1, [&](int64_t /*i*/) { params.experts[(group.token * params.choices) + choice] = last_expert; });
  }
  __syncwarp();
  params.write_weights<T>(group, group.token, softmax);
}

template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks<T>)
    route_gradient(const __grid_constant__ RouteGradientParams params, int lanes) {
  pdl_sync();
  const Subwarp group(lanes, params.tokens);
  params.on_token<T>(group, group.token);
}

// Enough for so many logits and one choice on each. It may be more than a warp has.
int64_t lanes_for(const Router& router, int logits_each) {
  return std::bit_ceil<uint64_t>(std::max(divide_up(router.expert_count, logits_each), router.choices));
}

template <class Params>
void launch_subwarps(Gpu device, void (*kernel)(Params, int), const Params& params, int64_t wanted_lanes) {
  const auto lanes = static_cast<int>(std::min<int64_t>(wanted_lanes, kWarpThreads));
  launch_grid(device,
              {.blocks = divide_up(params.tokens * lanes, kThreads), .threads = kThreads, .pdl = true},
              kernel, params, lanes);
}

// Few while that leaves the GPU room, or takes no more lanes.
int logits_per_lane(const Router& router) {
  constexpr int64_t kLatencyBoundThreads = 1 << 15;
  const int64_t lanes = lanes_for(router, kFewLogits);
  const bool is_free =
      router.tokens * lanes <= kLatencyBoundThreads || lanes == lanes_for(router, kManyLogits);
  return lanes <= kWarpThreads && is_free ? kFewLogits : kManyLogits;
}

template <class Key>
auto kernel_for(int logits_each) {
  return logits_each == kFewLogits ? route_in_registers<Key, kFewLogits>
                                   : route_in_registers<Key, kManyLogits>;
}

}  // namespace

void RouteParams::run(Gpu device) const {
  const int each = logits_per_lane(*this);
  if (dtype != f64 && expert_count % kVector == 0 && lanes_for(*this, each) <= kWarpThreads &&
      may_take_tuned_kernel()) {
    const bool has_short_keys = bias == nullptr && (1 << unused_key_bits(dtype)) >= kMaxExpertsInRegisters;
    // A whole warp finds a max in one instruction.
    const int64_t lanes = tokens * kWarpThreads <= kThreads ? kWarpThreads : lanes_for(*this, each);
    return launch_subwarps(device, has_short_keys ? kernel_for<uint32_t>(each) : kernel_for<uint64_t>(each),
                           *this, lanes);
  }
  visit_float(dtype,
              [&]<class T>() { launch_subwarps(device, route_plain<T>, *this, lanes_for(*this, each)); });
}

void RouteGradientParams::run(Gpu device) const {
  visit_float(dtype, [&]<class T>() {
    launch_subwarps(device, route_gradient<T>, *this, lanes_for(*this, logits_per_lane(*this)));
  });
}

}  // namespace backreel::detail
