#include "files/elements.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>

#include "copy.h"
#include "cpu/parallel.h"
#include "layout.h"
#include "pieces.h"
#include "tensor_impl.h"

namespace backreel::detail {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kPieceBytes = size_t{16} << 20U;

// Only for those that lie wholly inside, so that they take no more memory. A refusal does no harm.
void ask_for_huge_pages(void* start, size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20U;
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

// Gives each piece of the tensor, with dense CPU memory of the piece's shape and dtype.
void for_each_staged_piece(const Tensor& tensor,
                           const std::function<void(const Tensor& piece, const Tensor& staged)>& visit) {
  const int64_t most = std::min<int64_t>(kPieceBytes / element_size(tensor.dtype()), tensor.numel());
  // A power of two, so that the allocator's cache ends up with few such blocks.
  const Tensor room =
      allocate({static_cast<int64_t>(std::bit_ceil<uint64_t>(most))}, tensor.dtype(), Device::cpu());
  for_each_piece({tensor}, most, [&](const Tensors& pieces) {
    visit(pieces[0], view_of(room, pieces[0].shape(), dense_strides(pieces[0].shape())));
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
  // Neighbours share pages, and two threads that touch a fresh one together would both clear it.
  constexpr int64_t kTilesAtOnce = 8;
  cpu::parallel_for(std::ssize(tiles), kTilesAtOnce, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) copy_into(tiles[tile].first, tiles[tile].second);
  });
}

template <size_t Width>
void reverse_each(std::span<uint8_t> bytes) {
  for (size_t at = 0; at < bytes.size(); at += Width) std::reverse(&bytes[at], &bytes[at] + Width);
}

void swap_byte_order(std::span<uint8_t> bytes, size_t width) {
  if (width == 2) reverse_each<2>(bytes);
  if (width == 4) reverse_each<4>(bytes);
  if (width == 8) reverse_each<8>(bytes);
}

// The narrow values lie at the start of the wide ones' memory, so it works from the end.
template <class Unsigned, class Signed>
void widen_in_place(const FileChecks& check, const Tensor& host) {
  auto* wide = host.data<Signed>();
  for (int64_t i = host.numel(); i-- > 0;) {
    Unsigned value = 0;
    std::memcpy(&value, reinterpret_cast<const std::byte*>(wide) + (i * sizeof(Unsigned)), sizeof(value));
    check.that(std::in_range<Signed>(value), "it holds the uint64 value ", value,
               ", which no dtype can hold exactly. Save its view('int64') to keep the bits");
    wide[i] = static_cast<Signed>(value);
  }
}

// Returns the bytes that it took from the file.
size_t read_dense(const Input& file, uint64_t offset, const Tensor& host, Encoding encoding) {
  const size_t width = encoding.width_for(host.dtype());
  const std::span bytes(static_cast<uint8_t*>(host.raw_data()), host.numel() * width);
  file.read(offset, bytes.data(), bytes.size());
  if (encoding.is_big_endian) swap_byte_order(bytes, width);
  if (encoding.unsigned_bytes == 2) widen_in_place<uint16_t, int32_t>(file.check(), host);
  if (encoding.unsigned_bytes == 4) widen_in_place<uint32_t, int64_t>(file.check(), host);
  if (encoding.unsigned_bytes == 8) widen_in_place<uint64_t, int64_t>(file.check(), host);
  // NumPy takes any byte but 0 as true, and C++ leaves such a bool undefined.
  if (host.dtype() == boolean) {
    for (uint8_t& byte : bytes) byte = std::min<uint8_t>(byte, 1);
  }
  return bytes.size();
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

void read_elements(const Input& file, uint64_t offset, const Tensor& destination, Encoding encoding) {
  if (destination.device().is_cpu()) ask_for_huge_pages(destination.raw_data(), byte_count(destination));
  if (is_dense_on_cpu(destination)) {
    read_dense(file, offset, destination, encoding);
    return;
  }
  for_each_staged_piece(destination, [&](const Tensor& piece, const Tensor& staged) {
    offset += read_dense(file, offset, staged, encoding);
    // Far enough ahead that the disk stays busy through a run of small tensors too.
    file.prefetch(offset + (2 * kPieceBytes), byte_count(staged));
    copy_piece(piece, staged);
  });
}

void write_elements(OutputFile& file, const Tensor& source, bool big_endian) {
  if (is_dense_on_cpu(source) && !big_endian) return file.write(source.raw_data(), byte_count(source));
  for_each_staged_piece(source, [&](const Tensor& piece, const Tensor& staged) {
    copy_piece(staged, piece);
    const std::span bytes(static_cast<uint8_t*>(staged.raw_data()), byte_count(staged));
    if (big_endian) swap_byte_order(bytes, element_size(staged.dtype()));
    file.write(bytes.data(), bytes.size());
  });
}

}  // namespace backreel::detail
