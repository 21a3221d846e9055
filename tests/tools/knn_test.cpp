#include <limits>

#include "tests/tools/check_testing.h"

namespace backreel::testing::checking {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

template <class T>
Tensor two_rows(const std::vector<T>& values) {
  return tensor(values).reshape({2, -1});
}

// The first query's squared distances are 1, 1, 4, 9, 9 and just over 9. The second has only two points.
Command answer(const std::vector<int>& indices) {
  return {{"knn"},
          {{"x", tensor<double>({0, 10})},
           {"y", tensor<double>({1, -1, 2, 3, -3, 3 + 1e-9, 0, 12})},
           {"batch_x", tensor({0, 1})},
           {"batch_y", tensor({0, 0, 0, 0, 0, 0, 1, 1})},
           {"indices", two_rows(indices)}}};
}

Command first_answer(int a, int b, int c, int d) { return answer({a, b, c, d, 7, 6, -1, -1}); }

CPU_TEST("backreel-check: knn tells ties, a wrong set and a wrong order apart") {
  first_answer(0, 1, 2, 3).with({}, {"--strict", "-k", "4"}).expect(kPasses);
  first_answer(1, 0, 2, 3).expect(kPasses, "1 row has the same choice in another order");
  first_answer(0, 1, 2, 4).expect(kPasses, "1 row has another choice among exact ties");
  first_answer(1, 0, 2, 3).with({}, {"--strict"}).expect(kFails, "--strict refuses");

  const Command near = first_answer(0, 1, 2, 5);
  near.expect(kFails, "a wrong set in 1 of 2 rows: 0. The worst is row 0, by a distance of 6e-09");
  near.expect(kFails, "the missing 3 is at 9 (an --rtol over 6.7e-10 would allow that)");
  near.with({}, {"--rtol", "1e-9"}).expect(kPasses, "within the tolerance given");
  near.with({}, {"--rtol", "5e-10"}).expect(kFails);
  // A tie with the last place does not excuse the loss of a nearer point.
  first_answer(0, 1, 3, 4).with({}, {"--rtol", "1e-3"}).expect(kFails, "the missing 2 is at 4");

  const Command swapped = answer({0, 2, 1, 3, 6, 7, -1, -1});
  swapped.expect(
      kFails, "the right set in a wrong order in 2 of 2 rows: 0, 1. The worst is row 1, by a distance of 96");
  swapped.with({}, {"--unsorted"}).expect(kPasses);
  near.with({}, {"--unsorted"}).expect(kFails, "a wrong set");
  // Each step is within the tolerance, but the first and last are not.
  first_answer(3, 2, 0, 1).with({}, {"--atol", "6"}).expect(kFails, "the later 0 is at 1");
}

CPU_TEST("backreel-check: knn fails invalid indices, whatever the tolerance") {
  const auto expect_wrong = [](const Command& command, const char* cause) {
    command.with({}, {"--atol", "1e300"}).expect(kFails, cause);
  };
  expect_wrong(first_answer(0, 0, 2, 3), "row 0 has 0 twice");
  for (const int outside : {6, 8, -2}) {
    expect_wrong(first_answer(0, 1, 2, outside), "no row of y in its batch");
  }
  expect_wrong(first_answer(0, 1, 2, -1), "row 0 has 1 entries of -1, but should have 0");
  expect_wrong(answer({0, 1, 2, 3, 7, -1, 6, -1}), "row 1 has -1 before a neighbour");
  expect_wrong(answer({0, 1, 2, 3, 7, 6, 6, -1}), "row 1 has 6 twice");
  expect_wrong(first_answer(0, 1, 2, 3).with({}, {"--exclude-self"}),
               "row 0 has 0, which is the query itself");
  first_answer(1, 2, 3, 4).with({}, {"--exclude-self", "--strict"}).expect(kPasses);
  expect_wrong(first_answer(0, 1, 2, 3).with({}, {"-k", "5"}), "should be integers of shape [2,5]");
}

CPU_TEST("backreel-check: knn ranks NaN last, and no tolerance reaches it or an infinity") {
  const auto choosing = [](const std::vector<int>& indices) {
    return Command{{"knn", "--metric", "inner_product", "--rtol", "1"},
                   {{"x", tensor<double>({1})},
                    {"y", tensor<double>({kNan, 5, kInf, kNan})},
                    {"indices", tensor(indices).unsqueeze(0)}}};
  };
  choosing({2, 1, 0}).with({{"distances", tensor<double>({-kInf, -5, kNan}).unsqueeze(0)}}).expect(kPasses);
  choosing({2, 1, 3}).expect(kPasses, "exact ties");
  choosing({2, 0, 1}).expect(kFails, "wrong order");
  choosing({2, 0, 3}).expect(kFails, "a wrong set");
  choosing({1}).expect(kFails, "a wrong set");
}

CPU_TEST("backreel-check: knn's distances and gradients follow valid indices, and skip padding") {
  const Command right = first_answer(1, 0, 2, 4)
                            .with({{"distances", two_rows<double>({1, 1, 4, 9, 4, 100, kInf, kInf})},
                                   {"ddistances", two_rows<double>({1, 2, 0, 1, 1, 0, kNan, 5})},
                                   {"dx", tensor<double>({4, -4})},
                                   {"dy", tensor<double>({4, -2, 0, 0, -6, 0, 0, 4})}});
  right.expect(kPasses);
  right.with({{"indices", two_rows<int>({0, 1, 2, 3, 7, 6, -1, -1})}}).expect(kFails, "dy: 4 of 8");
  right.with({{"distances", two_rows<double>({1, 1, 4, 9, 4, 100, kInf, 3e38})}})
      .expect(kFails, "distances: 1 of");
  right.with({{"ddistances", ones({2, 3})}}).expect(kRefuses, "ddistances must be [2,4]");
  const Command distances = right.with({{"indices", {}}, {"dx", {}}, {"dy", {}}});
  distances.expect(kPasses);
  distances.with({}, {"--unsorted"}).expect(kRefuses, "must hold indices");
  distances.with({}, {"--metric", "manhattan"}).expect(kRefuses, "--metric");
}

CPU_TEST("backreel-check: knn's cosine allows for cancellation, and knows zero vectors") {
  // With this many pairs the reference takes them in chunks.
  const Tensor points = cat({zeros({1, 3}), normal({69, 3}, device, f32)}, 0);
  const Tensor x = leaf(points);
  const Tensor y = leaf(points.clone());
  const auto [distances, indices] = knn(x, y, 70, {.metric = Metric::cosine});
  const Tensor ddistances = normal({70, 70}, device, f32);
  distances.backward(ddistances);
  const Command right{{"knn", "--strict"},
                      {{"x", x},
                       {"y", y},
                       {"ddistances", ddistances},
                       {"indices", indices},
                       {"distances", distances + 1e-7},
                       {"dx", x.grad()},
                       {"dy", y.grad()}}};
  right.expect(kFails);
  right.with({}, {"--metric", "cosine"}).expect(kPasses);
  right.with({{"distances", distances + 1e-3}}, {"--metric", "cosine"}).expect(kFails, "distances: 4900 of");
}

}  // namespace
}  // namespace backreel::testing::checking
