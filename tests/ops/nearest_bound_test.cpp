#include "nearest/plan.h"
#include "nearest_testing.h"

#ifdef BACKREEL_TESTS_HAVE_CUDA
#include <cuda_runtime_api.h>
#endif

// The filter's error bound, against the errors that really occur.
namespace backreel::testing {
namespace {

using namespace detail::gpu;
using detail::KernelChoice;
using detail::Override;

Tensor lengths(const Tensor& rows) { return sqrt(sum(square(rows), 1)); }

// No GPU errs by as much as the assumptions allow, so here an opponent does.
CPU_TEST("nearest bound: the bar holds against the worst errors that it allows") {
  constexpr int64_t kCases = 500;
  const Options wide{.dtype = f64};
  double most_used = 0;
  for_each_seed(40, [&] {
    const int64_t features = any_of(std::array{1, 2, 3});
    const ErrorBound bound = ErrorBound::for_features(any_of(std::array{3, 200, 100'000}));
    const auto any_rows = [&] {
      return randn({kCases, features}, wide) * exp(3 * randn({kCases, 1}, wide) - 3);
    };
    const auto unit = [](const Tensor& rows) { return rows / lengths(rows).unsqueeze(1); };
    const auto moved = [&](const Tensor& rows, const Tensor& way) {
      return rows + (unit(way) * ((0x1p-11 * lengths(rows)) + (bound.underflow / 2)).unsqueeze(1));
    };
    // The winner and its rival tie. Packing takes the first away from the query, and brings the second
    // nearer.
    const Tensor winner = any_rows();
    const Tensor step = any_rows();
    const Tensor query = winner + step;
    const Tensor rival =
        query + (unit(any_bool() ? any_rows() : any_rows() - query) * lengths(step).unsqueeze(1));
    const Tensor x = moved(query, rival - winner + (1e-30 * step));
    const Tensor far = moved(winner, -step);
    const Tensor near = moved(rival, query - rival);

    const auto a = lengths(x).to_vector<double>();
    const auto far_length = lengths(far).to_vector<double>();
    const auto near_length = lengths(near).to_vector<double>();
    const auto far_distance = sum(square(x - far), 1).to_vector<double>();
    const auto near_distance = sum(square(x - near), 1).to_vector<double>();
    for (int64_t i = 0; i < kCases; ++i) {
      const auto error = [&](double length) {
        return 0.95 * bound.accumulation * (std::pow(a[i] + length, 2) + 1);
      };
      const auto least = static_cast<float>(std::max(near_distance[i] - error(near_length[i]), 0.0));
      const auto radius = static_cast<float>(std::max(far_length[i], near_length[i]));
      const double bar = bound.bar(least, static_cast<float>(a[i]), radius);
      most_used = std::max(most_used, (far_distance[i] + error(far_length[i]) - least) / (bar - least));
    }
  });
  CHECK(most_used < 1);
  CHECK(most_used > 0.9);
}

void with_each_filter(const std::function<void()>& body) {
  for (const KernelChoice choice : {KernelChoice::portable, KernelChoice::tuned}) {
    INFO((choice == KernelChoice::portable ? "portable filter" : "tuned filter"));
    const Override forced(detail::kernel_choice, choice);
    body();
  }
}

// Each query has two points at nearly the same distance, so rounding decides which scores better.
std::pair<Tensor, Tensor> near_ties(int64_t features, Device device) {
  const Tensor x = normal({400, features}, device);
  const Tensor step = 0.03 * normal(x.shape(), device);
  return {x, cat({x + step, x - step}, 0)};
}

GPU_TEST("nearest bound: one made too small gives wrong answers") {
  const auto [x, y] = near_ties(3, device);
  const Tensor expected = reference::nearest(x, y).to(device);
  const auto wrong_answers = [&, &x = x, &y = y](float factor) {
    const Override shrunk(nearest_forcing, {.bound_factor = factor});
    return sum(nearest(x, y) != expected).item<int64_t>();
  };
  with_each_filter([&] {
    CHECK(wrong_answers(1) == 0);
    CHECK(wrong_answers(0.25F) > 0);
  });
}

#ifdef BACKREEL_TESTS_HAVE_CUDA
template <class T>
std::vector<T> download(const T* source, int64_t count) {
  std::vector<T> values(count);
  REQUIRE(cudaMemcpy(values.data(), source, count * sizeof(T), cudaMemcpyDeviceToHost) == cudaSuccess);
  return values;
}

// As f64 [rows, features] on the CPU.
Tensor unpack(const PackedRows& packed, int64_t rows, int64_t features) {
  const int64_t octets = 2 * int64_t{packed.slices};
  const Tensor tiles =
      empty({detail::divide_up(rows, kPackedTileRows), octets, kPackedTileRows, kOctet}, {.dtype = f16});
  REQUIRE(cudaMemcpy(tiles.raw_data(), packed.bytes, tiles.numel() * sizeof(Half), cudaMemcpyDeviceToHost) ==
          cudaSuccess);
  return tiles.transpose(1, 2).reshape({-1, octets * kOctet}).slice(0, 0, rows).slice(1, 0, features).to(f64);
}

// The largest error of each kind, as a share of its bound.
struct Shares {
  double shift = 0, score = 0, bar = 0;
};

void measure(const FilterJob& job, const Tensor& x, const Tensor& y, Shares& shares) {
  const int64_t features = x.size(1);
  const Frame frame = download(job.frames, 1)[0];
  const Tensor packed_x = unpack(job.packed_x, x.size(0), features) / -2;
  const Tensor packed_y = unpack(job.packed_y, y.size(0), features);
  const Tensor packed = cat({packed_x, packed_y}, 0);
  const Tensor unrounded =
      (cat({x, y}, 0).to(f64) - tensor(download(job.centres, features)).to(f64)) * frame.scale;
  const auto length = lengths(packed).to_vector<double>();
  const auto shift = lengths(packed - unrounded).to_vector<double>();
  for (size_t row = 0; row < length.size(); ++row) {
    shares.shift = std::max(shares.shift, shift[row] / job.bound.shift(static_cast<float>(length[row])));
  }

  const std::vector<QueryState> states = download(job.queries, x.size(0));
  const auto least =
      reference::nearest_with_distances(packed_x, packed_y).squared_distances.to_vector<double>();
  const Tensor winners = index_select(packed_y, 0, reference::nearest(x, y));
  const auto winner = sum(square(packed_x - winners), 1).to_vector<double>();
  for (size_t query = 0; query < states.size(); ++query) {
    const QueryState& state = states[query];
    REQUIRE(state.is_filtered());
    const double error = std::abs(state.least_score - least[query]);
    shares.score = std::max(shares.score, error / job.bound.score_error(state.length, frame.radius));
    const double bar = job.bound.bar(state.least_score, state.length, frame.radius);
    shares.bar = std::max(shares.bar, (winner[query] - state.least_score) / (bar - state.least_score));
  }
}

GPU_TEST("nearest bound: real errors on hard data stay within it [slow]") {
  with_each_filter([&] {
    Shares shares;
    const auto search = [&](const Tensor& x, const Tensor& y) {
      const auto inspect = [&](const FilterJob& job) {
        synchronize(device);
        measure(job, x.to(Device::cpu()), y.to(Device::cpu()), shares);
      };
      const Override watched(nearest_forcing, {.inspect = inspect});
      static_cast<void>(nearest(x, y));
    };
    for (const int64_t features : {1, 2, 12, 60, 200, 770}) {
      const auto [x, y] = near_ties(features, device);
      search(x, y);
      search(x + 1000, y + 1000);
      // Tensor cores cut off the bits of small terms beside a large one. Here those all have one sign, and
      // the large terms cancel.
      const Tensor amplitudes = cat({-ones({100, 1}, {.device = device}), 0.01 * normal({100, 1}, device),
                                     ones({100, 1}, {.device = device})},
                                    0) *
                                (1 + (0.01 * normal({300, 1}, device)));
      for (int exponent = 0; exponent <= 14; ++exponent) {
        const Tensor pattern = std::ldexp(0.7, -exponent) * (1 + rand({1, features}, {.device = device}));
        pattern.select(1, 0).fill_(1.45);
        search(amplitudes * pattern * 1.001, amplitudes * pattern);
      }
    }
    INFO("shift ", shares.shift, ", score ", shares.score, ", bar ", shares.bar);
    CHECK(std::max({shares.shift, shares.score, shares.bar}) < 1);
    // Else the data would not be hard.
    CHECK((shares.shift > 0.9 && shares.score > 0.01 && shares.bar > 0.3));
  });
}
#endif

}  // namespace
}  // namespace backreel::testing
