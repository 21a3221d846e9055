#pragma once

#include <array>
#include <optional>

#include "distributed/network.h"

namespace backreel::detail {

// Such as "f32[4,16] on a GPU": what all ranks' tensors must have in common.
std::string outline(const Tensor& tensor);

// The ranks behind a Communicator. MPI and NCCL hang or return garbage when ranks make different calls, so
// before each call the hosts meet and compare them.
class Group : public std::enable_shared_from_this<Group> {
 public:
  // What a rank brings to a meeting, of which all learn the largest.
  using Ballot = std::array<int64_t, 3>;

  // Collective.
  explicit Group(std::unique_ptr<Network> network);

  static Group& of(const Communicator& communicator);
  Communicator communicator() { return Communicator(shared_from_this()); }

  Network& network() const { return *network_; }
  const Seat& seat() const { return network_->seat(); }
  Device device() const;
  // The same on every rank, so it can name what they did together.
  int64_t meetings() const { return meetings_; }

  // Throws on every rank unless all describe the same call. In a capture, each replay meets again.
  Collectives& meet(const Checks& check, std::string call, Device device);

  struct Difference {
    size_t position;
    int rank;
    std::string first_ranks, its_own;  // Empty past a list's end.
  };
  // Collective: the first place at which some rank's list differs from the first rank's. No line is empty.
  std::optional<Difference> first_difference(const std::vector<std::string>& lines);

  // The time from a meeting until this rank has done its part. If it ends before `end`, the other ranks wait
  // for what will never come, and the group is broken.
  class Part {
   public:
    [[nodiscard]] Part(Group& group, Collectives& collectives) : group_(group), collectives_(collectives) {}
    Part(const Part&) = delete;
    Part& operator=(const Part&) = delete;
    ~Part();

    Collectives& collectives() const { return collectives_; }
    void send_bucket(const Tensors& gradients);
    // Finds a rank that has made a further call meanwhile. A replay makes none, so it does not repeat this.
    void meet_again(const Checks& check, const std::string& point) { group_.compare_calls(check, point); }
    void end() { has_ended_ = true; }

   private:
    Group& group_;
    Collectives& collectives_;
    int gpu_buckets_ = 0;
    bool has_ended_ = false;
  };

  bool is_broken() const { return state_ == State::broken; }
  // The ballot for this rank's last meeting, unless another rank has had its last already.
  std::optional<Ballot> leave();

 private:
  enum class State { whole, broken, deserted, left };

  void check_whole(const Checks& check) const;
  bool all_have(uint64_t hash);
  void compare_calls(const Checks& check, const std::string& call);

  std::unique_ptr<Network> network_;
  std::string gpu_shortage_;  // Why `device` throws, if it does.
  std::optional<Device> gpu_in_use_;
  State state_ = State::whole;
  int deserter_ = 0;
  int64_t meetings_ = 0;
  // On a GPU, a call from inside a backward function shares their queue, so its place in it must agree too.
  int gpu_buckets_under_way_ = 0;
};

}  // namespace backreel::detail
