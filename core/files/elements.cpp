#include "core/files/elements.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <memory>

#include "core/cpu/parallel.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/pieces.h"
#include "core/tensor/tensor_impl.h"

namespace backreel::detail {
namespace {

constexpr size_t kPieceBytes = size_t{16} << 20U;

void for_each_staged_piece(const Tensor& tensor, DType dtype, const PieceVisitor& visit) {
  const int64_t max_elements = std::min<int64_t>(kPieceBytes / element_size(dtype), tensor.numel());
  // A power of two, so that the allocator's cache ends up with few such blocks.
  const Tensor buffer =
      allocate({static_cast<int64_t>(std::bit_ceil<uint64_t>(max_elements))}, dtype, Device::cpu());
  for_each_piece({tensor}, max_elements, [&](const Tensors& pieces) {
    visit(pieces[0], view_of(buffer, pieces[0].shape(), dense_strides(pieces[0].shape())));
  });
}

// Halves the longest axis until both sides of a tile fit the cache.
void list_tiles(const Tensor& a, const Tensor& b, std::vector<std::pair<Tensor, Tensor>>& tiles) {
  constexpr int64_t kTileElements = 65536;
  if (a.numel() <= kTileElements) {
    tiles.emplace_back(a, b);
    return;
  }
  const auto axis = static_cast<int>(std::ranges::max_element(a.shape()) - a.shape().begin());
  const int64_t half = a.size(axis) / 2;
  list_tiles(narrow(a, axis, 0, half), narrow(b, axis, 0, half), tiles);
  list_tiles(narrow(a, axis, half, a.size(axis) - half), narrow(b, axis, half, a.size(axis) - half), tiles);
}

// On the CPU the two differ in their strides, as for Fortran order, and a copy in row order would miss the
// cache at each element.
void copy_piece(const Tensor& destination, const Tensor& source) {
  if (destination.device().is_cuda() || source.device().is_cuda()) return copy_into(destination, source);
  std::vector<std::pair<Tensor, Tensor>> tiles;
  list_tiles(destination, source, tiles);
  // Adjacent tiles share pages, and two threads that fault on a fresh page together would both clear it.
  constexpr int64_t kTilesPerTask = 8;
  cpu::parallel_for(std::ssize(tiles), kTilesPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) copy_into(tiles[tile].first, tiles[tile].second);
  });
}

void for_each_copied_piece(const Tensor& source, const std::function<void(const Tensor& staged)>& visit) {
  for_each_staged_piece(source, source.dtype(), [&](const Tensor& piece, const Tensor& staged) {
    copy_piece(staged, piece);
    visit(staged);
  });
}

// Starts at the stored array's element `first`.
void read_dense(const Input& file, uint64_t offset, uint64_t first, const Tensor& host, Encoding encoding) {
  const uint64_t begin = first * encoding.bits();
  const uint64_t end = begin + (host.numel() * encoding.bits());
  file.read(offset + (begin / 8), host.raw_data(), ((end + 7) / 8) - (begin / 8));
  decode(file.check(), host, encoding, begin % 8 != 0);
}

}  // namespace

uint64_t stored_bytes(const FileChecks& check, std::string_view what, std::span<const int64_t> shape,
                      size_t element_bytes) {
  // As in Checks::size: the strides of an empty tensor must not overflow either.
  int64_t widest_bytes = sizeof(double);
  uint64_t bytes = element_bytes;
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(widest_bytes, std::max<int64_t>(size, 1), &widest_bytes)) {
      check.fail("the size of ", what, " overflows: its shape is ", format_shape(shape));
    }
    bytes *= size;
  }
  return bytes;
}

Shape loadable_shape(const FileChecks& check, std::string_view what, const std::vector<int64_t>& shape) {
  check.that(shape.size() <= Shape::kMaxRank, what, " has ", shape.size(), " axes, but a Tensor has at most ",
             Shape::kMaxRank);
  return shape;
}

std::string_view bytes_of(const Tensor& host) {
  return {static_cast<const char*>(host.raw_data()), byte_count(host)};
}

// Only the huge pages that lie wholly inside the tensor, so that it takes no more memory.
void ask_for_huge_pages(const Tensor& tensor) {
  constexpr size_t kHugePage = size_t{2} << 20U;
  void* start = tensor.raw_data();
  size_t bytes = byte_count(tensor);
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

Tensor without_repeats(const Tensor& tensor, const Shape& strides) {
  Tensor result = tensor;
  for (int axis = 0; axis < tensor.dim(); ++axis) {
    if (strides[axis] == 0 && tensor.size(axis) > 1) result = narrow(result, axis, 0, 1);
  }
  return result;
}

void read_pieces(const Input& file, uint64_t offset, const Tensor& tensor, Encoding encoding,
                 const PieceVisitor& visit) {
  uint64_t done = 0;
  for_each_staged_piece(tensor, encoding.dtype, [&](const Tensor& piece, const Tensor& staged) {
    read_dense(file, offset, done, staged, encoding);
    done += staged.numel();
    // Far enough ahead that the disk stays busy across many small tensors too.
    file.prefetch(offset + (done * encoding.bits() / 8) + (2 * kPieceBytes), byte_count(staged));
    visit(piece, staged);
  });
}

void read_elements(const Input& file, uint64_t offset, const Tensor& destination, Encoding encoding) {
  if (destination.device().is_cpu() && !repeats_elements(destination)) ask_for_huge_pages(destination);
  if (is_dense_on_cpu(destination) && destination.dtype() == encoding.dtype) {
    return read_dense(file, offset, 0, destination, encoding);
  }
  read_pieces(file, offset, destination, encoding, [](const Tensor& piece, const Tensor& staged) {
    copy_piece(without_repeats(piece, piece.strides()), without_repeats(staged, piece.strides()));
  });
}

void copy_bytes(const Tensor& source, const std::function<void(std::string_view)>& visit) {
  if (!is_dense_on_cpu(source)) {
    return for_each_copied_piece(source, [&](const Tensor& staged) { visit(bytes_of(staged)); });
  }
  // Small enough to stay in the core's cache, which pays for the copy.
  constexpr size_t kSliceBytes = size_t{512} << 10U;
  std::string copy;
  for (size_t done = 0; done < byte_count(source); done += kSliceBytes) {
    visit(copy = bytes_of(source).substr(done, kSliceBytes));
  }
}

void write_elements(OutputFile& file, const Tensor& source, bool big_endian) {
  if (is_dense_on_cpu(source) && !big_endian) return file.write(bytes_of(source));
  for_each_copied_piece(source, [&](const Tensor& staged) {
    if (big_endian) swap_byte_order(staged.raw_data(), staged.numel(), element_size(staged.dtype()));
    file.write(bytes_of(staged));
  });
}

}  // namespace backreel::detail
