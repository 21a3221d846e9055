#pragma once

#include "ops/gemm/gmm_params.h"

// One for each GmmChoice. choice.h says which products each can take.
namespace backreel::detail::gpu {

void launch_plain_gmm(Gpu device, const GmmParams& params);
void launch_portable_gmm(Gpu device, const GmmParams& params);

// A product split by rows, one split by depth, or both in one launch. Null stands for none.
struct GmmProducts {
  const GmmParams* by_rows;
  const GmmParams* by_depth;

  const GmmParams& either() const { return by_rows != nullptr ? *by_rows : *by_depth; }
};
void launch_hopper_gmm(Gpu device, const GmmProducts& products);

}  // namespace backreel::detail::gpu
