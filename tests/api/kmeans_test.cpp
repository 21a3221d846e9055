#include <backreel/backreel.h>

#include "tests/api/as_a_user.h"

namespace {

TEST_CASE("API: kmeans [cpu]") {
  const br::Tensor x = br::tensor({0.0F, 2.0F, 10.0F, 14.0F}, {4, 1});
  const br::KMeansOptions options{.max_iterations = 10, .centres = br::tensor({0.0F, 2.0F}, {2, 1})};
  const auto [centres, assignments, inertia] = br::kmeans(x, 2, options);
  CHECK(values(centres) == Values{1, 12});
  CHECK(values(assignments) == Values{0, 0, 1, 1});
  CHECK(inertia.item<double>() == 10);

  const br::KMeans one = br::kmeans(x, 1);
  CHECK(values(one.centres) == Values{6.5});
  CHECK(values(one.assignments) == Values{0, 0, 0, 0});
  CHECK(one.inertia.item<double>() == 131);
}

}  // namespace
