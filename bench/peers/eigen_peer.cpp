// gmm's forward, dgrad and wgrad as a user of Eigen would write them. eigen_peer.py calls this.
#include <Eigen/Core>

#include <cstdint>
#include <string>

namespace {

using Rows = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Columns = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::ColMajor>;

struct Gmm {
  const float *a, *b, *dy;
  float *out, *da, *db;
  const std::int64_t* bounds;  // Group g has the rows from bounds[g] up to bounds[g + 1].
  std::int64_t groups, k, n;

  auto rows_of(const float* all, std::int64_t width, std::int64_t g) const {
    return Rows::Map(all + (bounds[g] * width), bounds[g + 1] - bounds[g], width);
  }
  auto rows_of(float* all, std::int64_t width, std::int64_t g) const {
    return Rows::Map(all + (bounds[g] * width), bounds[g + 1] - bounds[g], width);
  }

  // Weights is the layout of b and db. Backward is a loop of its own, since in training it comes later.
  template <class Weights>
  void run(int threads) const {
#pragma omp parallel for schedule(dynamic) default(shared) num_threads(threads)
    for (std::int64_t g = 0; g < groups; ++g) {
      rows_of(out, n, g).noalias() = rows_of(a, k, g) * Weights::Map(b + (g * k * n), k, n);
    }
#pragma omp parallel for schedule(dynamic) default(shared) num_threads(threads)
    for (std::int64_t g = 0; g < groups; ++g) {
      rows_of(da, k, g).noalias() = rows_of(dy, n, g) * Weights::Map(b + (g * k * n), k, n).transpose();
      Weights::Map(db + (g * k * n), k, n).noalias() = rows_of(a, k, g).transpose() * rows_of(dy, n, g);
    }
  }
};

}  // namespace

extern "C" const char* eigen_version() {
  static const std::string version = std::to_string(EIGEN_WORLD_VERSION) + "." +
                                     std::to_string(EIGEN_MAJOR_VERSION) + "." +
                                     std::to_string(EIGEN_MINOR_VERSION);
  return version.c_str();
}

// NOLINTNEXTLINE(readability-non-const-parameter): it does not see the writes through Gmm.
extern "C" void eigen_gmm(const float* a, const float* b, const float* dy, float* out, float* da, float* db,
                          const std::int64_t* bounds, std::int64_t groups, std::int64_t k, std::int64_t n,
                          bool trans_b, int threads) {
  const Gmm gmm{a, b, dy, out, da, db, bounds, groups, k, n};
  if (trans_b) return gmm.run<Columns>(threads);
  gmm.run<Rows>(threads);
}
