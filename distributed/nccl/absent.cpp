#include "distributed/gpus.h"

namespace backreel::detail {

std::string gpu_identity(Device /*gpu*/) { return ""; }

std::unique_ptr<Collectives> connect_gpus(const Checks& check, Network& /*network*/, Device gpu) {
  check.fail("the tensor is on ", gpu,
             ", but this program was built without NCCL. Install it and build afresh, or use the CPU");
}

}  // namespace backreel::detail
