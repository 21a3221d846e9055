#pragma once

#include <backreel/distributed.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/tensor/checks.h"

// The interface to MPI and NCCL. The ranks have agreed on each call beforehand.
namespace backreel::detail {

// For the tensors of one kind of device. They are dense and untracked, and have one axis.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual void broadcast(const Tensor& tensor, int root) = 0;
  virtual void all_reduce(const Tensor& tensor, ReduceOp op) = 0;
  virtual void all_gather(const Tensor& all, const Tensor& own) = 0;

  // Starts to sum floats in place, overlapped with other work. The tensors must be left alone until `wait`.
  virtual void start_all_reduce(const Tensors& tensors) = 0;
  // Makes progress on them, without waiting for another rank.
  virtual void progress() {}
  // Whatever the device does after this call sees the results.
  virtual void wait() = 0;
};

struct RankInfo {
  int rank = 0, size = 1;
  int local_rank = 0, local_size = 1;
};

class Network {
 public:
  virtual ~Network() = default;

  virtual const RankInfo& info() const = 0;

  // These two are for small messages between hosts, and do not queue behind tensors.
  virtual void all_reduce_max(std::span<int64_t> values) = 0;
  virtual std::vector<std::string> all_gather(const std::string& own) = 0;  // The text may hold no zero byte.

  // Whether the next call for a GPU's collectives must connect the GPUs, which is collective.
  virtual bool needs_connecting() const = 0;
  // All calls for a GPU must name the same one.
  virtual Collectives& collectives(const Checks& check, Device device) = 0;
};

std::unique_ptr<Network> single_rank_network();

}  // namespace backreel::detail
