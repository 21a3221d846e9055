#include "core/tensor/copy.h"
#include "distributed/network.h"

namespace backreel::detail {
namespace {

class SingleRankCollectives final : public Collectives {
 public:
  void broadcast(const Tensor& /*tensor*/, int /*root*/) override {}
  void all_reduce(const Tensor& /*tensor*/, ReduceOp /*op*/) override {}
  void all_gather(const Tensor& all, const Tensor& own) override { copy_into(all, own); }
  void start_all_reduce(const Tensors& /*tensors*/) override {}
  void wait() override {}
};

class SingleRankNetwork final : public Network {
 public:
  const RankInfo& info() const override { return info_; }
  void all_reduce_max(std::span<int64_t> /*values*/) override {}
  std::vector<std::string> all_gather(const std::string& own) override { return {own}; }
  bool needs_connecting() const override { return false; }
  Collectives& collectives(const Checks& /*check*/, Device /*device*/) override { return collectives_; }

 private:
  RankInfo info_;
  SingleRankCollectives collectives_;
};

}  // namespace

std::unique_ptr<Network> single_rank_network() { return std::make_unique<SingleRankNetwork>(); }

}  // namespace backreel::detail
