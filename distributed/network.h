#pragma once

#include <backreel/distributed.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/tensor/checks.h"

// What MPI and NCCL do for us. The ranks have agreed on each call beforehand.
namespace backreel::detail {

// For the tensors of one kind of device. They are dense and untracked, and have one axis.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual void broadcast(const Tensor& tensor, int root) = 0;
  virtual void all_reduce(const Tensor& tensor, ReduceOp op) = 0;
  virtual void all_gather(const Tensor& all, const Tensor& own) = 0;

  // Sums floats in place, beside other work. The tensors must be left alone until `finish`.
  virtual void start_sums(const Tensors& tensors) = 0;
  // Moves those sums along, without waiting for another rank.
  virtual void advance() {}
  // Whatever the device does after this call sees the sums.
  virtual void finish() = 0;
};

struct Seat {
  int rank = 0, size = 1;
  int local_rank = 0, local_size = 1;
};

class Network {
 public:
  virtual ~Network() = default;

  virtual const Seat& seat() const = 0;

  // These two are for small messages between hosts, and do not queue behind tensors.
  virtual void keep_largest(std::span<int64_t> values) = 0;
  virtual std::vector<std::string> gather(const std::string& own) = 0;  // A zero byte ends a text.

  // Whether the next call for a GPU's collectives must connect the GPUs, which is collective.
  virtual bool needs_connecting() const = 0;
  // All calls for a GPU must name the same one.
  virtual Collectives& collectives(const Checks& check, Device device) = 0;
};

// Of this process alone.
std::unique_ptr<Network> lone_network();

}  // namespace backreel::detail
