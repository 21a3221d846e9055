#include <cmath>
#include <set>

#include "ops/common/kernel_override.h"
#include "ops/nearest/kmeans_seed_params.h"
#include "tests/support/cpu_testing.h"

namespace backreel::testing {
namespace {

// One plain step in f64, on the reference's assignments. An empty cluster's centre stays.
Tensor plain_step(const Tensor& x, const Tensor& centres) {
  const int64_t features = centres.numel() / centres.size(0);
  const auto points = x.to_vector<double>();
  const auto assignments = reference::nearest(x, centres).to_vector<int64_t>();
  std::vector<double> sums(centres.numel());
  std::vector<double> counts(centres.size(0));
  for (int64_t row = 0; row < x.size(0); ++row) {
    ++counts[assignments[row]];
    for (int64_t i = 0; i < features; ++i) {
      sums[(assignments[row] * features) + i] += points[(row * features) + i];
    }
  }
  auto means = centres.to_vector<double>();
  for (int64_t i = 0; i < centres.numel(); ++i) {
    if (counts[i / features] > 0) means[i] = sums[i] / counts[i / features];
  }
  return floats(means, centres.shape(), x.device(), f64);
}

void expect_consistent(const Tensor& x, const KMeans& found) {
  CHECK(found.centres.dtype() == x.dtype());
  CHECK(found.inertia.dtype() == (x.dtype() == f64 ? f64 : f32));
  expect_same_bits(found.assignments, reference::nearest(x, found.centres));
  const Tensor differences = x.to(f64) - index_select(found.centres, 0, found.assignments).to(f64);
  expect_rounded(found.inertia, sum(differences * differences));
}

void expect_same_clusters(const KMeans& actual, const KMeans& expected) {
  expect_same_bits(actual.centres, expected.centres);
  expect_same_bits(actual.assignments, expected.assignments);
}

KMeans seeded(const Tensor& x, int64_t clusters, int64_t max_iterations, uint64_t seed = 1) {
  manual_seed(seed);
  return kmeans(x, clusters, {.max_iterations = max_iterations});
}

// In shuffled order, `sizes[c]` points near (4c, 4c, ...). One step from there must find their means.
void expect_means_of_sizes(const std::vector<int64_t>& sizes, int64_t features, DType dtype, Device device) {
  std::vector<int64_t> labels;
  for (int64_t cluster = 0; cluster < std::ssize(sizes); ++cluster) {
    labels.insert(labels.end(), sizes[cluster], cluster);
  }
  const auto rows = std::ssize(labels);
  const auto others = randint(0, rows, {rows}).to_vector<int64_t>();
  for (int64_t row = 0; row < rows; ++row) std::swap(labels[row], labels[others[row]]);
  const Device cpu = Device::cpu();
  const Tensor start =
      (4 * arange(std::ssize(sizes)).to(f64)).unsqueeze(1).expand({std::ssize(sizes), features});
  const Tensor ids = integers(labels, cpu);
  const Tensor x = (index_select(start, 0, ids) + (normal({rows, features}, cpu, f64) / 5)).to(dtype);

  const auto step_on = [&](Device where) {
    return kmeans(x.to(where), start.size(0), {.max_iterations = 1, .centres = start.to(dtype).to(where)});
  };
  const KMeans found = step_on(device);
  const Tensor sums = index_add(zeros_like(start), 0, ids, x.to(f64) - index_select(start, 0, ids));
  expect_rounded(found.centres.to(cpu),
                 start + (sums / maximum(integers(sizes, cpu).to(f64), 1).unsqueeze(1)));
  expect_exact(found.assignments, ids);
  // In f64 any other order of the sums would show.
  with_each_thread_count([&] { expect_same_clusters(step_on(cpu), found); });
}

DEVICE_TEST("kmeans: a worked example, step by step") {
  const Tensor x = floats({0, 2, 4, 10, 14}, {5}, device);
  const Tensor start = floats({0, 2}, {2}, device);
  const auto expect_after = [&](int64_t steps, const std::vector<double>& centres,
                                const std::vector<double>& assignments, double inertia) {
    const KMeans found = kmeans(x, 2, {.max_iterations = steps, .centres = start});
    expect_same_bits(found.centres, floats(centres, {2}, device));
    expect_values(found.assignments, assignments);
    expect_same_bits(found.inertia, floats({inertia}, {}, device));
    CHECK(found.centres.raw_data() != start.raw_data());
  };
  expect_after(0, {0, 2}, {0, 1, 1, 1, 1}, 212);
  expect_after(1, {0, 7.5}, {0, 0, 1, 1, 1}, 64.75);
  expect_after(3, {2, 12}, {0, 0, 0, 1, 1}, 16);
  expect_after(std::numeric_limits<int64_t>::max(), {2, 12}, {0, 0, 0, 1, 1}, 16);
  expect_values(start, {0, 2});
}

DEVICE_TEST("kmeans: a step equals a plain one for any shapes, strides and dtypes") {
  for_each_seed(40, [&] {
    const DType dtype = any_of(kFloats);
    const int64_t features = any_of(std::array{1, 1, 2, 3, 8, 36});
    const bool flat = features == 1 && any_bool();
    const auto points = [&](int64_t rows) {
      return any_layout(normal(flat ? Shape{rows} : Shape{rows, features}, device, dtype));
    };
    const Tensor x = points(any_of(std::array{1, 7, 65, 700}));
    const Tensor start = points(any_of(std::array{1, 2, 9, 40}));
    const KMeans found = kmeans(x, start.size(0), {.max_iterations = 1, .centres = start});
    expect_rounded(found.centres, plain_step(x, start));
    expect_consistent(x, found);
  });
}

DEVICE_TEST("kmeans: it follows a plain loop to its end, also far from the origin") {
  for (const double offset : {0.0, 1e6}) {
    for (const DType dtype : {f32, f64}) {
      const Tensor x = ((8 * normal({600, 2}, device, f64)) + offset).to(dtype);
      const Tensor start = x.slice(0, 0, 7);
      Tensor expected = start;
      for (int steps = 1; steps <= 60; ++steps) {
        expected = plain_step(x, expected).to(dtype);
        // On both sides of the steps at which a GPU is asked whether it has converged.
        if (steps > 9 && steps < 60) continue;
        const KMeans found = kmeans(x, 7, {.max_iterations = steps, .centres = start});
        assert_close(found.centres, expected, {.rtol = 0, .atol = 1e-8});
        expect_consistent(x, found);
      }
      expect_exact(expected, plain_step(x, expected));
      assert_close(kmeans(x, 7, {.centres = start}).centres, expected, {.rtol = 0, .atol = 1e-8});
    }
  }
}

GPU_TEST(
    "kmeans: steps that reuse the packed points give the CPU's bits, on tight clusters and outliers too") {
  const Tensor tight = normal({3, 1, 20}, device) + (1e-4 * normal({3, 400, 20}, device));
  const Tensor x =
      cat({tight.reshape({-1, 20}), normal({700, 20}, device), 1e6 * normal({2, 20}, device)}, 0);
  const auto fit = [](const Tensor& points) {
    return kmeans(points, 600, {.max_iterations = 7, .centres = points.slice(0, 0, 600)});
  };
  const KMeans expected = fit(x.to(Device::cpu()));
  const detail::Override at_once(detail::kernel_override.force_fallback, true);
  with_each_kernel(device, [&] { expect_same_clusters(fit(x), expected); });
}

DEVICE_TEST("kmeans: clusters on each side of the lengths of a run and a group") {
  const std::vector<int64_t> runs{64, 64, 65, 0, 1, 63, 128, 129, 0, 0, 8, 9, 577, 640};
  for (const DType dtype : kFloats) {
    for (const int64_t features : {3, 4}) expect_means_of_sizes(runs, features, dtype, device);
  }
  expect_means_of_sizes(runs, 300, f64, device);
  expect_means_of_sizes({16384}, 1, f64, device);
  expect_means_of_sizes({16385}, 1, f64, device);
  expect_means_of_sizes({4096, 4097, 0, 4095, 8193, 3, 4161}, 2, f64, device);
  expect_means_of_sizes({5, 41000, 70}, 4, f32, device);
}

// A GPU sorts bands of 512 clusters, and cuts more than 32768 rows into segments.
DEVICE_TEST("kmeans: few and many rows, in one band of clusters and in several") {
  for (const auto& [clusters, largest] : {std::pair{512, 3}, {513, 3}, {1100, 20}, {40, 4500}, {600, 120}}) {
    expect_means_of_sizes(randint(0, largest, {clusters}).to_vector<int64_t>(), 1, f64, device);
  }
}

DEVICE_TEST("kmeans: an empty cluster waits for convergence, and then takes the farthest point") {
  const Tensor x = floats({0, 2, 10, 11, 21}, {5}, device);
  const auto centres_after = [&](int64_t steps, const std::vector<double>& start) {
    const KMeans found =
        kmeans(x, std::ssize(start),
               {.max_iterations = steps, .centres = floats(start, {std::ssize(start)}, device)});
    expect_consistent(x, found);
    return found.centres;
  };
  expect_values(centres_after(1, {0, 99, 10}), {1, 99, 14});
  expect_values(centres_after(2, {0, 99, 10}), {1, 21, 14});
  expect_values(centres_after(100, {0, 99, 10}), {1, 21, 10.5});
  expect_values(centres_after(1, {1, 1, 14, 14}), {1, 21, 14, 10});
  expect_values(centres_after(100, {0, 2, 10, 11, 21, 99}), {0, 2, 10, 11, 21, 99});
}

DEVICE_TEST("kmeans: an empty cluster finds the farthest point at distances that f32 cannot hold") {
  for (const double scale : {1e-25, 1.0, 1e20}) {
    const KMeans found = kmeans(scale * floats({0, 1, 2, 9}, {4}, device), 2,
                                {.centres = scale * floats({0, 1000}, {2}, device)});
    expect_same_bits(found.assignments, integers({0, 0, 0, 1}, device));
  }
}

DEVICE_TEST("kmeans: with fewer distinct points than clusters, every point is a centre") {
  for (const DType dtype : kFloats) {
    const Tensor distinct = normal({5, 3}, device, dtype);
    for (const int64_t rows : {1, 6, 3000}) {
      const Tensor x = index_select(distinct, 0, randint(0, 5, {rows}));
      for (const Tensor& start : {Tensor(), normal({9, 3}, device, dtype) + 50}) {
        const KMeans found =
            kmeans(x, 9, {.max_iterations = std::numeric_limits<int64_t>::max(), .centres = start});
        expect_values(found.inertia, {0});
        expect_exact(index_select(found.centres, 0, found.assignments), x);
        CHECK(std::isfinite(sum(found.centres.to(f64)).item<double>()));
      }
    }
  }
}

DEVICE_TEST("kmeans: k-means++ draws by the running sum of squared distances") {
  // Small integers make every sum exact, so the order of the additions does not matter.
  for (const auto& [rows, features, dtype] :
       {std::tuple{1, 2, f32}, {200, 40, bf16}, {257, 11, f16}, {4097, 4, f32}, {66000, 1, f64}}) {
    const Tensor x = randint(-50, 50, {rows, features}).to(dtype).to(device);
    const Tensor centres = seeded(x, 6, 0).centres;
    manual_seed(1);
    const auto fractions = rand({6}, {.dtype = f64}).to_vector<double>();
    for (int64_t centre = 0; centre < 6; ++centre) {
      auto row = static_cast<int64_t>(fractions[centre] * rows);
      if (centre > 0 && rows > 1) {
        const Tensor weights =
            nearest_with_distances(x, centres.slice(0, 0, centre)).squared_distances.to(f64);
        row = sum(cumsum(weights, 0) <= fractions[centre] * sum(weights)).item<int64_t>();
      }
      expect_same_bits(centres.select(0, centre), x.select(0, row));
    }
  }
}

DEVICE_TEST("kmeans: k-means++ draws no point twice while another is left") {
  std::vector<double> points(5000, 1e100);
  points[17] = 0;
  points[4096] = 1e-100;
  points[4999] = std::nextafter(1e100, 0.0);
  const Tensor x = floats(points, {5000}, device, f64);
  for (uint64_t seed = 0; seed < 10; ++seed) {
    const auto centres = seeded(x, 4, 0, seed).centres.to_vector<double>();
    CHECK(std::set(centres.begin(), centres.end()).size() == 4);
  }
}

TEST_CASE("kmeans: a draw that rounding takes past the last weight still has weight [cpu]") {
  detail::WeightTree tree(40);
  std::vector<double> nodes(tree.starts[tree.levels]);
  tree.nodes = nodes.data();
  *tree.at(0, 3) = *tree.at(0, 21) = 1;
  for (const int64_t node : {0, 1}) tree.fill(1, node);
  *tree.at(2, 0) = 2.5;  // As if the sum had been rounded up.
  CHECK(tree.draw(0) == 3);
  CHECK(tree.draw(0.99) == 21);
}

DEVICE_TEST("kmeans: a seed gives the same bits on each run and device, and at any vector level") {
  for (const DType dtype : {f32, f64}) {
    const Tensor x = normal({5000, 12}, device, dtype);
    const KMeans found = seeded(x, 10, 20);
    expect_consistent(x, found);
    const KMeans again = seeded(x, 10, 20);
    expect_same_clusters(again, found);
    expect_same_bits(again.inertia, found.inertia);
    CHECK(seeded(x, 10, 20, 2).centres.to_vector<double>() != found.centres.to_vector<double>());

    const auto expect_same_on_cpu = [&] { expect_same_clusters(seeded(x.to(Device::cpu()), 10, 20), found); };
    with_each_thread_count(expect_same_on_cpu);
    with_each_vector_level(expect_same_on_cpu);
  }
}

DEVICE_TEST("kmeans: no points, no features, and inputs that require gradients") {
  const Tensor start = leaf(normal({2, 3}, device));
  const KMeans of_none = kmeans(normal({0, 3}, device), 2, {.centres = start});
  expect_same_bits(of_none.centres, start);
  CHECK(of_none.assignments.shape() == Shape{0});
  expect_values(of_none.inertia, {0});

  const KMeans featureless = kmeans(normal({3, 0}, device), 2);
  CHECK(featureless.centres.shape() == Shape{2, 0});
  expect_values(featureless.assignments, {0, 0, 0});
  expect_values(featureless.inertia, {0});

  for (const Tensor& centres : {Tensor(), start}) {
    const KMeans found = kmeans(leaf(normal({20, 3}, device)), 2, {.centres = centres});
    CHECK_FALSE(found.centres.requires_grad());
    CHECK_FALSE(found.inertia.requires_grad());
  }
}

DEVICE_TEST("kmeans: bad arguments") {
  const Tensor x = normal({6, 2}, device);
  const auto from = [&](const Tensor& centres) { return kmeans(x, 3, {.centres = centres}); };
  EXPECT_ERROR(kmeans(Tensor(), 3), "kmeans: x ");
  EXPECT_ERROR(kmeans(x.to(i32), 3), "kmeans: x must be");
  EXPECT_ERROR(kmeans(x.unsqueeze(0), 3), "kmeans: x must be [rows, F] or [rows]");
  EXPECT_ERROR(kmeans(x.slice(0, 0, 0), 3), "kmeans: x must have a row to draw centres from");
  EXPECT_ERROR(kmeans(x, 0), "kmeans: clusters must be positive, but is 0");
  EXPECT_ERROR(kmeans(x, std::numeric_limits<int64_t>::max()), "kmeans: ");
  EXPECT_ERROR(kmeans(x, 3, {.max_iterations = -1}),
               "kmeans: max_iterations must not be negative, but is -1");
  EXPECT_ERROR(from(normal({4, 2}, device)), "kmeans: centres must be [3,2] for 3 clusters");
  EXPECT_ERROR(from(normal({3, 1}, device)), "kmeans: centres must be [3,2] for 3 clusters");
  EXPECT_ERROR(from(normal({3, 2}, device, f64)), "kmeans: x and centres must have one dtype");
  if (device.is_cuda()) EXPECT_ERROR(from(normal({3, 2}, Device::cpu())), "must be on one device");
  for (const double bad : {kNan, kInf, -kInf}) {
    const Tensor points = floats({0, 1, 2, bad, 4, 5}, {3, 2}, device);
    EXPECT_ERROR(kmeans(points, 2), "kmeans: x must be finite, but holds");
    EXPECT_ERROR(from(points), "kmeans: centres must be finite, but holds");
  }
  EXPECT_ERROR(kmeans(floats({0, -1e200}, {2}, device, f64), 1),
               "kmeans: x must be at most 1e140 in magnitude");
  const Function graph = capture(device, [&](const Tensors&) { return kmeans(x, 3).centres; });
  EXPECT_ERROR(graph({}), "kmeans: it waits for the GPU");
}

}  // namespace
}  // namespace backreel::testing
