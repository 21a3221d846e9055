#include "distributed/mpi/all_reduce_queue.h"

#include "core/runtime/runtime.h"
#include "distributed/mpi/reduce_rows.h"
#include "distributed/mpi/status.h"

namespace backreel::detail::mpi {
namespace {

// Each reduce-scatter in flight holds a buffer about as large as its values.
constexpr size_t kMaxScatters = 8;

// Moving keeps the vectors' memory, which MPI may be reading.
template <class Queue>
auto& move_first(Queue& from, Queue& to) {
  to.push_back(std::move(from.front()));
  from.pop_front();
  return to.back();
}

}  // namespace

AllReduceQueue::AllReduceQueue(MPI_Comm original, const RankInfo& info)
    : scatters_(duplicate(original)), gathers_(duplicate(original)), info_(info) {}

void AllReduceQueue::add(const Tensor& values, ReduceOp op) {
  waiting_.push_back({values, static_cast<std::byte*>(values.raw_data()), op});
}

void AllReduceQueue::progress() {
  while (!waiting_.empty() && scattering_.size() < kMaxScatters) scatter(move_first(waiting_, scattering_));
  while (!scattering_.empty() && is_complete(scattering_.front().request)) {
    reduce_and_gather(move_first(scattering_, gathering_));
  }
  while (!gathering_.empty() && is_complete(gathering_.front().request)) gathering_.pop_front();
}

void AllReduceQueue::wait() {
  while (!waiting_.empty() || !scattering_.empty() || !gathering_.empty()) progress();
}

// A rank's own slice stays where it is.
void AllReduceQueue::scatter(Reduction& r) {
  const auto start_of = [&](int rank) {
    return static_cast<int>(r.values.numel() * rank / info_.size * element_size(r.values.dtype()));
  };
  const int own_count = start_of(info_.rank + 1) - start_of(info_.rank);
  int received = 0;
  for (int rank = 0; rank < info_.size; ++rank) {
    r.starts.push_back(start_of(rank));
    r.counts.push_back(start_of(rank + 1) - start_of(rank));
    r.sent_counts.push_back(rank == info_.rank ? 0 : r.counts.back());
    r.received_starts.push_back(received);
    received += r.received_counts.emplace_back(rank == info_.rank ? 0 : own_count);
  }
  r.received = std::make_unique<Buffer>(cpu_runtime().allocator(), std::max(received, 1));
  check_mpi(
      MPI_Ialltoallv(r.data, r.sent_counts.data(), r.starts.data(), MPI_BYTE, r.received->data(),
                     r.received_counts.data(), r.received_starts.data(), MPI_BYTE, scatters_, &r.request),
      "reduce a tensor");
}

void AllReduceQueue::reduce_and_gather(Reduction& r) {
  void* own = r.data + r.starts[info_.rank];
  std::vector<const void*> rows(info_.size);
  for (int rank = 0; rank < info_.size; ++rank) {
    rows[rank] = rank == info_.rank ? own : r.received->data<std::byte>() + r.received_starts[rank];
  }
  reduce_rows(own, rows, r.counts[info_.rank] / element_size(r.values.dtype()), r.values.dtype(), r.op);
  r.received = {};
  check_mpi(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_BYTE, r.data, r.counts.data(), r.starts.data(), MPI_BYTE,
                            gathers_, &r.request),
            "reduce a tensor");
}

}  // namespace backreel::detail::mpi
