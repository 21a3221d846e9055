#include "distributed/mpi/cpu_collectives.h"

#include <map>

#include "core/tensor/copy.h"
#include "distributed/flat.h"
#include "distributed/mpi/status.h"

namespace backreel::detail::mpi {
namespace {

// MPI counts in an int. Pieces far below that limit also keep the buffers small, and let stages overlap.
constexpr size_t kPieceBytes = size_t{8} << 20U;
// Below this, copying a message costs less than sending it alone.
constexpr size_t kMinMessageBytes = size_t{32} << 10U;

int count_of(const Tensor& piece) { return static_cast<int>(byte_count(piece)); }

void add(Reductions& queue, const Tensor& tensor, ReduceOp op) {
  for (const Tensor& piece : cut(tensor, kPieceBytes)) queue.add(piece, op);
}

}  // namespace

CpuCollectives::CpuCollectives(MPI_Comm original, const Seat& seat)
    : comm_(private_copy(original)), seat_(seat), all_reduces_(original, seat), sums_(original, seat) {}

void CpuCollectives::broadcast(const Tensor& tensor, int root) {
  for (const Tensor& piece : cut(tensor, kPieceBytes)) {
    check_mpi(MPI_Bcast(piece.raw_data(), count_of(piece), MPI_BYTE, root, comm_), "broadcast a tensor");
  }
}

void CpuCollectives::all_reduce(const Tensor& tensor, ReduceOp op) {
  add(all_reduces_, tensor, op);
  all_reduces_.finish();
}

void CpuCollectives::all_gather(const Tensor& all, const Tensor& own) {
  if (byte_count(all) <= kPieceBytes) {
    return check_mpi(MPI_Allgather(own.raw_data(), count_of(own), MPI_BYTE, all.raw_data(), count_of(own),
                                   MPI_BYTE, comm_),
                     "gather tensors");
  }
  // MPI's offsets are ints too.
  const auto row = [&](int rank) { return narrow(all, 0, rank * own.numel(), own.numel()); };
  copy_into(row(seat_.rank), own);
  for (int rank = 0; rank < seat_.size; ++rank) broadcast(row(rank), rank);
}

void CpuCollectives::start_sums(const Tensors& tensors) {
  std::map<DType, Tensors> small;
  for (const Tensor& tensor : tensors) {
    if (byte_count(tensor) < kMinMessageBytes * seat_.size) {
      small[tensor.dtype()].push_back(tensor);
    } else {
      add(sums_, tensor, ReduceOp::sum);
    }
  }
  for (const auto& [dtype, its_tensors] : small) add_together(its_tensors);
  advance();
}

void CpuCollectives::finish() {
  sums_.finish();
  for (const auto& [tensor, place] : std::exchange(to_unpack_, {})) copy_into(tensor, place);
}

void CpuCollectives::add_together(const Tensors& tensors) {
  if (tensors.size() == 1) return add(sums_, tensors[0], ReduceOp::sum);
  int64_t elements = 0;
  for (const Tensor& tensor : tensors) elements += tensor.numel();
  const Tensor pack = allocate_like(tensors[0], {elements});
  for (int64_t start = 0; const Tensor& tensor : tensors) {
    const Tensor place = narrow(pack, 0, start, tensor.numel());
    copy_into(place, tensor);
    to_unpack_.emplace_back(tensor, place);
    start += tensor.numel();
  }
  add(sums_, pack, ReduceOp::sum);
}

}  // namespace backreel::detail::mpi
