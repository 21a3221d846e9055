#include "core/kernels/visit_dtype.h"
#include "cuda/gemm/choice.h"
#include "cuda/gemm/launchers.h"
#include "cuda/gemm/realignment.h"
#include "cuda/runtime/gpu.h"

namespace backreel::detail {
namespace {

using namespace gpu;

int usable_capability(Gpu device) { return BACKREEL_WITH_SM90 ? traits_of(device).compute_capability : 0; }

GmmChoice choice_for(Gpu device, const GmmParams& params) {
  return choose_gmm(params, usable_capability(device), kernel_override.choice,
                    traits_of(device).f32_to_f64_ratio);
}

void launch_portable(Gpu device, const GmmParams& params) {
  if (params.is_exact_f32()) return launch_portable_gmm<float, false>(device, params);
  visit_among<BFloat16, Half, float>(params.dtype,
                                     [&]<class T>() { launch_portable_gmm<T, true>(device, params); });
}

void launch_hopper(Gpu device, const GmmLaunch& launch) {
  const bool b_is_k_major = launch.m_grouped != nullptr && launch.m_grouped->b.column_major;
  const auto launch_as = [&]<class T, bool IsExactF32 = false>() {
    if constexpr (BACKREEL_WITH_SM90) {
      b_is_k_major ? launch_hopper_gmm<T, true, IsExactF32>(device, launch)
                   : launch_hopper_gmm<T, false, IsExactF32>(device, launch);
    }
  };
  if (launch.primary().is_exact_f32()) return launch_as.operator()<float, true>();
  visit_among<BFloat16, Half, float>(launch.primary().dtype, launch_as);
}

void launch_dense(Gpu device, const MatmulParams& params) {
  const std::optional<GmmParams> gemm =
      as_hopper_gmm(params, usable_capability(device), kernel_override.choice);
  gemm ? launch_hopper(device, {.m_grouped = &*gemm, .k_grouped = nullptr})
       : launch_cublas_gemm(device, params);
}

}  // namespace

void MatmulParams::run(Gpu device) const {
  if (takes_gemv(*this, kernel_override.choice)) return launch_gemv(device, *this);
  const std::optional<realign::Plan> plan = realign::Plan::of(*this, kernel_override);
  if (!plan) return launch_dense(device, *this);
  const Scratch<std::byte> scratch(device, plan->scratch_bytes());
  plan->run(
      scratch.data(), [device](const CopyLines& copy) { copy.run(device); },
      [device](const MatmulParams& tile) { launch_dense(device, tile); });
}

void GmmParams::run(Gpu device) const {
  switch (choice_for(device, *this)) {
    case GmmChoice::plain: return launch_plain_gmm(device, *this);
    case GmmChoice::portable: return launch_portable(device, *this);
    case GmmChoice::hopper:
      return launch_hopper(device,
                           grouping == Grouping::m ? GmmLaunch{this, nullptr} : GmmLaunch{nullptr, this});
  }
}

void GmmBackwardParams::run(Gpu device) const {
  if (choice_for(device, da) == GmmChoice::hopper && choice_for(device, db) == GmmChoice::hopper) {
    return launch_hopper(device, {.m_grouped = &da, .k_grouped = &db});
  }
  da.run(device);
  db.run(device);
}

GmmTraits GmmParams::traits(Gpu device) const {
  const GmmChoice choice = choice_for(device, *this);
  const bool is_hopper = choice == GmmChoice::hopper;
  return {.name = name_of(choice),
          .fuses_activation = is_hopper && dtype == bf16,
          .can_gather = is_hopper && element_size(dtype) == 2};
}

}  // namespace backreel::detail
