#pragma once

#include <backreel/tensor.h>

#include <cstddef>
#include <memory>
#include <optional>

/// @file
/// Training in several processes, called ranks. Link the CMake target `backreel::distributed`.
namespace backreel {

namespace detail {
class Group;
class Replica;
}  // namespace detail

/// How `all_reduce` combines the ranks' elements.
enum class ReduceOp { sum, mean, min, max };

/// A cheap, shared handle to a group of ranks that includes this process. CPU tensors go through MPI. GPU
/// tensors go through NCCL, in stream order with the GPU's other work and without blocking the host.
///
/// Every rank must make the same collective calls in the same order, from one thread at a time. Where the
/// calls or their tensors differ, every rank throws, and no element has changed.
class Communicator {
 public:
  /// All ranks that mpirun or srun started, or without them a world of one. The first call is collective.
  /// It initializes MPI unless you have, and in that case also finalizes it.
  static Communicator world();
  /// This process alone, with neither MPI nor NCCL.
  static Communicator self();

  int rank() const;        ///< This process's number among these ranks, from 0.
  int size() const;        ///< How many ranks there are.
  int local_rank() const;  ///< This process's number among the job's ranks on this machine, from 0.
  /// The GPU of the local rank, or the CPU where there is none. Throws if two ranks would share a GPU.
  Device device() const;

  // Collective calls.

  /// Returns once every rank has called it. It does not wait for a GPU.
  void barrier() const;
  /// Overwrites the tensor with the root's.
  void broadcast(const Tensor& tensor, int root = 0) const;
  /// Overwrites each element with its result over all ranks, which has the same bits on each.
  /// 16-bit floats are summed in f32, integers wrap around, and NaN propagates.
  void all_reduce(const Tensor& tensor, ReduceOp op = ReduceOp::sum) const;
  /// Every rank's tensor, stacked along a new first axis. It has no gradient rule.
  Tensor all_gather(const Tensor& tensor) const;

 private:
  friend class detail::Group;
  explicit Communicator(std::shared_ptr<detail::Group> group);

  std::shared_ptr<detail::Group> group_;
};

/// How `DataParallel` weights and sends gradients.
struct DataParallelOptions {
  /// This rank's part of each batch, in any unit. The average weights each rank by it.
  double share = 1;
  /// Gradients are all-reduced once this many bytes of them are ready. By default 1 MiB, or on a GPU 25 MiB.
  std::optional<std::size_t> bucket_bytes = {};
};

/// Averages the gradients of a model that each rank has a copy of. All its calls are collective.
class DataParallel {
 public:
  /// Overwrites the parameters with the first rank's. They must be leaves on one device. Throws, naming the
  /// first difference, unless every rank has the same number, shapes and dtypes.
  DataParallel(const Communicator& ranks, Tensors parameters, const DataParallelOptions& options = {});

  /// `loss.backward()` and average_gradients() in one, so that communication overlaps the backward pass.
  /// The loss may be untracked on some ranks.
  void backward(const Tensor& loss, const BackwardOptions& options = {});
  /// Replaces each gradient with its weighted average over the ranks. One that a rank lacks counts as zero,
  /// and one that all lack stays undefined. 16-bit gradients are added in f32.
  void average_gradients();
  /// Changes this rank's DataParallelOptions::share. A rank with a share of 0 adds nothing.
  void set_share(double share);

 private:
  std::shared_ptr<detail::Replica> replica_;
};

}  // namespace backreel
