#pragma once

#include "gmm_kernel.h"

// One for each GmmChoice. choice.h says which products each can take.
namespace backreel::detail::gpu {

void launch_plain_gmm(Gpu device, const GmmKernel& kernel);
void launch_portable_gmm(Gpu device, const GmmKernel& kernel);

// A product split by rows, one split by depth, or both in one launch. Null stands for none.
struct GmmProducts {
  const GmmKernel* by_rows;
  const GmmKernel* by_depth;

  const GmmKernel& either() const { return by_rows != nullptr ? *by_rows : *by_depth; }
};
void launch_hopper_gmm(Gpu device, const GmmProducts& products);

}  // namespace backreel::detail::gpu
