#pragma once

#include "ops/gemm/gmm_params.h"
#include "ops/gemm/matmul_params.h"

// cuBLAS, the GEMV, and one for each GmmChoice. choice.h says which GEMMs each can take. The templates are
// instantiated in files of their own, which compile in parallel.
namespace backreel::detail::gpu {

void launch_cublas_gemm(Gpu device, const MatmulParams& params);
void launch_gemv(Gpu device, const MatmulParams& params);

void launch_plain_gmm(Gpu device, const GmmParams& params);
template <class T, bool OnTensorCores>
void launch_portable_gmm(Gpu device, const GmmParams& params);

// An M-grouped GEMM, a K-grouped one, or both in one launch. Null stands for none.
struct GmmLaunch {
  const GmmParams* m_grouped;
  const GmmParams* k_grouped;

  const GmmParams& primary() const { return m_grouped != nullptr ? *m_grouped : *k_grouped; }
};
template <class T, bool BIsKMajor, bool IsExactF32>
void launch_hopper_gmm(Gpu device, const GmmLaunch& launch);

}  // namespace backreel::detail::gpu
