#include "core/tensor/copy.h"
#include "distributed/network.h"

namespace backreel::detail {
namespace {

class LoneCollectives final : public Collectives {
 public:
  void broadcast(const Tensor& /*tensor*/, int /*root*/) override {}
  void all_reduce(const Tensor& /*tensor*/, ReduceOp /*op*/) override {}
  void all_gather(const Tensor& all, const Tensor& own) override { copy_into(all, own); }
  void start_sums(const Tensors& /*tensors*/) override {}
  void finish() override {}
};

class LoneNetwork final : public Network {
 public:
  const Seat& seat() const override { return seat_; }
  void keep_largest(std::span<int64_t> /*values*/) override {}
  std::vector<std::string> gather(const std::string& own) override { return {own}; }
  bool needs_connecting() const override { return false; }
  Collectives& collectives(const Checks& /*check*/, Device /*device*/) override { return collectives_; }

 private:
  Seat seat_;
  LoneCollectives collectives_;
};

}  // namespace

std::unique_ptr<Network> lone_network() { return std::make_unique<LoneNetwork>(); }

}  // namespace backreel::detail
