#include <Eigen/Core>

#include <algorithm>
#include <vector>

#include "convert.h"
#include "cpu/parallel.h"
#include "gmm_kernel.h"
#include "matmul_kernel.h"
#include "visit_dtype.h"

// matmul and gmm: one parallel region over the tiles of all their products.
namespace backreel::detail {
namespace {

constexpr int64_t kTileSide = 128;
constexpr int64_t kTileDepth = 256;

template <class T>
using Panel =
    Eigen::Map<Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>, Eigen::AlignedMax>;

// A thread's own panels. Copying into them widens 16-bit inputs, and makes every operand look the same to
// Eigen, whose order of summation can depend on layout and alignment.
template <class T>
struct Workspace {
  using Buffer = std::vector<T, Eigen::aligned_allocator<T>>;
  Buffer a = Buffer(kTileSide * kTileDepth);
  Buffer b = Buffer(kTileSide * kTileDepth);
  Buffer sums = Buffer(kTileSide * kTileSide);
};

template <class T>
Workspace<T>& workspace() {
  thread_local Workspace<T> instance;
  return instance;
}

template <class T>
void load(Panel<Wide<T>>& panel, const Matrices& source, int64_t offset) {
  const T* first = static_cast<const T*>(source.data) + offset;
  const int64_t stride = source.leading_stride;
  for (int64_t row = 0; row < panel.rows(); ++row) {
    Wide<T>* line = &panel(row, 0);
    if (source.column_major) {
      for (int64_t i = 0; i < panel.cols(); ++i) line[i] = widen(first[(i * stride) + row]);
    } else {
      for (int64_t i = 0; i < panel.cols(); ++i) line[i] = widen(first[(row * stride) + i]);
    }
  }
}

class TiledProducts {
 public:
  TiledProducts(const Matrices& a, const Matrices& b, void* out, const void* addend = nullptr)
      : a_(a), b_(b), out_(out), addend_(addend) {}

  void add(const Product& product) {
    for (int64_t row = 0; row < product.m && product.n > 0; row += kTileSide) {
      for (int64_t column = 0; column < product.n; column += kTileSide) {
        tiles_.push_back({product, row, column});
      }
    }
    multiplications_ += static_cast<double>(product.m * product.n) * static_cast<double>(product.k + 1);
  }

  void run(DType dtype, DType out_dtype) const {
    if (tiles_.empty()) return;
    // About eight multiplications cost as much as one element of a simple loop.
    const auto tile_cost = static_cast<int64_t>(multiplications_ / 8 / static_cast<double>(tiles_.size()));
    visit_float(dtype, [&]<class T>() {
      cpu::parallel_for_each(std::ssize(tiles_), tile_cost, [&](int64_t i) {
        out_dtype == dtype ? multiply<T, T>(tiles_[i]) : multiply<T, Wide<T>>(tiles_[i]);
      });
    });
  }

 private:
  struct Tile {
    Product product;
    int64_t row, column;
  };

  template <class T, class Out>
  void multiply(const Tile& tile) const {
    using W = Wide<T>;
    const auto& [product, row, column] = tile;
    Workspace<W>& buffers = workspace<W>();
    Panel<W> sums(buffers.sums.data(), std::min(kTileSide, product.m - row),
                  std::min(kTileSide, product.n - column));
    sums.setZero();
    for (int64_t done = 0; done < product.k; done += kTileDepth) {
      const int64_t depth = std::min(kTileDepth, product.k - done);
      Panel<W> left(buffers.a.data(), sums.rows(), depth);
      Panel<W> right(buffers.b.data(), depth, sums.cols());
      load<T>(left, a_, product.a_offset + a_.offset(row, done));
      load<T>(right, b_, product.b_offset + b_.offset(done, column));
      sums.noalias() += left * right;
    }
    for (int64_t i = 0; i < sums.rows(); ++i) {
      const int64_t offset = product.out_offset + ((row + i) * product.n) + column;
      if (addend_ != nullptr) {
        const Out* earlier = static_cast<const Out*>(addend_) + offset;
        for (int64_t j = 0; j < sums.cols(); ++j) sums(i, j) += widen(earlier[j]);
      }
      Out* line = static_cast<Out*>(out_) + offset;
      for (int64_t j = 0; j < sums.cols(); ++j) line[j] = convert<Out>(sums(i, j));
    }
  }

  Matrices a_, b_;
  void* out_;
  const void* addend_;
  std::vector<Tile> tiles_;
  double multiplications_ = 0;
};

}  // namespace

void MatmulKernel::run(Cpu /*cpu*/) const {
  TiledProducts products(a, b, out, addend);
  for (int64_t i = 0; i < batch; ++i) {
    products.add({i * a.batch_stride, i * b.batch_stride, i * m * n, m, n, k});
  }
  products.run(dtype, out_dtype);
}

void GmmKernel::run(Cpu /*cpu*/) const {
  TiledProducts products(a, b, out);
  Range rows{0, 0};
  for (int64_t group = 0; group < groups.count; ++group) {
    rows = {rows.end, rows.end + groups.size(group)};
    products.add(product(group, rows));
  }
  products.run(dtype, out_dtype);
}

}  // namespace backreel::detail
