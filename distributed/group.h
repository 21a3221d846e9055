#pragma once

#include <array>
#include <optional>

#include "distributed/network.h"

namespace backreel::detail {

// Such as "f32[4,16] on a GPU": what all ranks' tensors must have in common.
std::string signature_text(const Tensor& tensor);

// The process group behind a Communicator. MPI and NCCL hang or return garbage when ranks make different
// calls, so before each one the hosts compare them in a handshake.
class Group : public std::enable_shared_from_this<Group> {
 public:
  // All-reduced with max: the call's hash, its complement, and this rank's number if it is exiting, else -1.
  using Handshake = std::array<int64_t, 3>;

  // Collective.
  explicit Group(std::unique_ptr<Network> network);

  static Group& of(const Communicator& communicator);
  Communicator communicator() { return Communicator(shared_from_this()); }

  Network& network() const { return *network_; }
  const RankInfo& info() const { return network_->info(); }
  Device device() const;
  // The same on every rank, so it identifies a collective call.
  int64_t call_count() const { return call_count_; }

  // Throws on every rank unless all describe the same call. In a capture, each replay repeats the handshake.
  Collectives& begin_collective(const Checks& check, std::string call, Device device);

  struct Difference {
    size_t position;
    int rank;
    std::string on_rank_0, on_rank;  // Empty past a list's end.
  };
  // Collective: the first line at which some rank's list differs from rank 0's. No line is empty.
  std::optional<Difference> first_difference(const std::vector<std::string>& lines);

  // Spans a collective, from its handshake until this rank has done its part. If it is destroyed before
  // `end`, the other ranks would wait forever, so the group is marked broken.
  class CollectiveScope {
   public:
    [[nodiscard]] CollectiveScope(Group& group, Collectives& collectives)
        : group_(group), collectives_(collectives) {}
    CollectiveScope(const CollectiveScope&) = delete;
    CollectiveScope& operator=(const CollectiveScope&) = delete;
    ~CollectiveScope();

    Collectives& collectives() const { return collectives_; }
    void send_bucket(const Tensors& gradients);
    // Detects a rank that has made an extra call meanwhile. A replay makes none, so it does not repeat this.
    void handshake(const Checks& check, const std::string& point) { group_.compare_calls(check, point); }
    void end() { has_ended_ = true; }

   private:
    Group& group_;
    Collectives& collectives_;
    int gpu_buckets_ = 0;
    bool has_ended_ = false;
  };

  bool is_broken() const { return state_ == State::broken; }
  // This rank's last handshake, unless another rank has exited already.
  std::optional<Handshake> leave();

 private:
  enum class State { ok, broken, peer_exited, finalized };

  void check_ok(const Checks& check) const;
  bool all_equal(uint64_t hash);
  void compare_calls(const Checks& check, const std::string& call);

  std::unique_ptr<Network> network_;
  std::string gpu_shortage_;  // Why `device` throws, if it does.
  std::optional<Device> gpu_in_use_;
  State state_ = State::ok;
  int exited_rank_ = 0;
  int64_t call_count_ = 0;
  // On a GPU, a collective called during backward shares the buckets' stream, so its position must agree too.
  int gpu_buckets_in_flight_ = 0;
};

}  // namespace backreel::detail
