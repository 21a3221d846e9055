#include "distributed/mpi/cpu_collectives.h"

#include <map>

#include "core/tensor/copy.h"
#include "distributed/flat.h"
#include "distributed/mpi/status.h"

namespace backreel::detail::mpi {
namespace {

// MPI counts in an int. Chunks far below that limit also keep the buffers small, and let stages overlap.
constexpr size_t kChunkBytes = size_t{8} << 20U;
// Below this, copying a message costs less than sending it alone.
constexpr size_t kMinMessageBytes = size_t{32} << 10U;

int count_of(const Tensor& chunk) { return static_cast<int>(byte_count(chunk)); }

void add(AllReduceQueue& queue, const Tensor& tensor, ReduceOp op) {
  for (const Tensor& chunk : chunks_of(tensor, kChunkBytes)) queue.add(chunk, op);
}

}  // namespace

CpuCollectives::CpuCollectives(MPI_Comm original, const RankInfo& info)
    : comm_(duplicate(original)), info_(info), all_reduces_(original, info), buckets_(original, info) {}

void CpuCollectives::broadcast(const Tensor& tensor, int root) {
  for (const Tensor& chunk : chunks_of(tensor, kChunkBytes)) {
    check_mpi(MPI_Bcast(chunk.raw_data(), count_of(chunk), MPI_BYTE, root, comm_), "broadcast a tensor");
  }
}

void CpuCollectives::all_reduce(const Tensor& tensor, ReduceOp op) {
  add(all_reduces_, tensor, op);
  all_reduces_.wait();
}

void CpuCollectives::all_gather(const Tensor& all, const Tensor& own) {
  if (byte_count(all) <= kChunkBytes) {
    return check_mpi(MPI_Allgather(own.raw_data(), count_of(own), MPI_BYTE, all.raw_data(), count_of(own),
                                   MPI_BYTE, comm_),
                     "gather tensors");
  }
  // MPI's offsets are ints too.
  const auto row = [&](int rank) { return narrow(all, 0, rank * own.numel(), own.numel()); };
  copy_into(row(info_.rank), own);
  for (int rank = 0; rank < info_.size; ++rank) broadcast(row(rank), rank);
}

void CpuCollectives::start_all_reduce(const Tensors& tensors) {
  std::map<DType, Tensors> small;
  for (const Tensor& tensor : tensors) {
    if (byte_count(tensor) < kMinMessageBytes * info_.size) {
      small[tensor.dtype()].push_back(tensor);
    } else {
      add(buckets_, tensor, ReduceOp::sum);
    }
  }
  for (const auto& [dtype, its_tensors] : small) add_coalesced(its_tensors);
  progress();
}

void CpuCollectives::wait() {
  buckets_.wait();
  for (const auto& [tensor, slice] : std::exchange(to_unpack_, {})) copy_into(tensor, slice);
}

void CpuCollectives::add_coalesced(const Tensors& tensors) {
  if (tensors.size() == 1) return add(buckets_, tensors[0], ReduceOp::sum);
  int64_t elements = 0;
  for (const Tensor& tensor : tensors) elements += tensor.numel();
  const Tensor coalesced = allocate_like(tensors[0], {elements});
  for (int64_t start = 0; const Tensor& tensor : tensors) {
    const Tensor slice = narrow(coalesced, 0, start, tensor.numel());
    copy_into(slice, tensor);
    to_unpack_.emplace_back(tensor, slice);
    start += tensor.numel();
  }
  add(buckets_, coalesced, ReduceOp::sum);
}

}  // namespace backreel::detail::mpi
