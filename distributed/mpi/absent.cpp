#include "distributed/launcher.h"

namespace backreel::detail {

std::shared_ptr<Group> join_job(const Checks& check) {
  const int launched = launched_ranks().value_or(1);
  check.that(launched <= 1, launched,
             " ranks were started, but this program was built without MPI. Install it, and build afresh");
  return nullptr;
}

}  // namespace backreel::detail
