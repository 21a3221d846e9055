#include <backreel/backreel.h>

#include "tests/api/as_a_user.h"

namespace {

TEST_CASE("API: a key-value cache, and the memory for one [cpu]") {
  const br::Tensor cache = br::zeros({1, 4, 1, 1});
  br::append_to_cache(cache, br::ones({1, 2, 1, 1}), br::tensor({1}));
  CHECK(values(cache) == Values{0, 1, 1, 0});
  const br::Tensor other = br::zeros_like(cache);
  br::append_to_cache(cache, other, br::full({1, 1, 1, 1}, 2), br::full({1, 1, 1, 1}, 3), br::tensor({3}));
  CHECK(values(cache) == Values{0, 1, 1, 2});
  CHECK(values(other) == Values{0, 0, 0, 3});
  CHECK(br::available_host_memory() > 0);
}

}  // namespace
