#include "distributed/group.h"

#include <algorithm>
#include <sstream>

#include "core/runtime/capture.h"
#include "distributed/gpus.h"

namespace backreel::detail {
namespace {

// FNV-1a, since std::hash may differ between the ranks' builds.
uint64_t hash_of(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

std::string next_line(std::istream& text) {
  std::string line;
  std::getline(text, line);
  return line;
}

}  // namespace

std::string signature_text(const Tensor& tensor) {
  return message(tensor.dtype(), tensor.shape(), tensor.device().is_cpu() ? " on the CPU" : " on a GPU");
}

Group::Group(std::unique_ptr<Network> network)
    : network_(std::move(network)), gpu_shortage_(find_gpu_shortage(*network_)) {}

Group& Group::of(const Communicator& communicator) {
  Checks("Communicator").that(communicator.group_ != nullptr, "this one has been moved from");
  return *communicator.group_;
}

Device Group::device() const {
  Checks("Communicator::device").that(gpu_shortage_.empty(), gpu_shortage_);
  return device_for(info());
}

Collectives& Group::begin_collective(const Checks& check, std::string call, Device device) {
  Capture* capture = Capture::in_progress();
  if (capture != nullptr && capture->device() != device) refuse_setting_in_capture(check.op());
  if (device.is_cuda() && gpu_in_use_) {
    check.that(device == *gpu_in_use_, "a rank uses one GPU, and this one has used ", *gpu_in_use_,
               ", but the tensor is on ", device);
  }

  check.that(capture == nullptr || !network_->needs_connecting(),
             "the first call for a GPU connects the ranks' GPUs, which cannot be captured. Make one before");

  if (device.is_cuda() && gpu_buckets_in_flight_ > 0) {
    call += message(" behind ", gpu_buckets_in_flight_, " buckets of gradients");
  }
  // NCCL needs all ranks to capture together, and then to replay the graphs that they captured together.
  compare_calls(check, capture != nullptr ? call + ", capturing a graph" : call);
  if (capture != nullptr) {
    capture->guard_replays([group = shared_from_this(), check,
                            replay = message(call, ", replaying the graph from call ", call_count_)] {
      group->compare_calls(check, replay);
    });
  }

  Collectives& collectives = network_->collectives(check, device);
  if (device.is_cuda()) gpu_in_use_ = device;
  return collectives;
}

void Group::check_ok(const Checks& check) const {
  check.that(state_ != State::broken,
             "an earlier call failed half-way, and the other ranks are still waiting in it. End the program");
  check.that(state_ != State::peer_exited, "rank ", exited_rank_, " has ended without making this call");
  check.that(state_ != State::finalized, "MPI has been finalized");
}

// All hashes are equal exactly if max(hash) == ~max(~hash), which is their minimum.
bool Group::all_equal(uint64_t hash) {
  const auto own = static_cast<int64_t>(hash);
  Handshake handshake{own, ~own, -1};
  network_->all_reduce_max(handshake);
  if (handshake[2] >= 0) {
    state_ = State::peer_exited;
    exited_rank_ = static_cast<int>(handshake[2]);
  }
  return handshake[0] == ~handshake[1];
}

std::optional<Group::Handshake> Group::leave() {
  if (state_ != State::ok) return std::nullopt;
  state_ = State::finalized;
  return Handshake{0, 0, info().rank};
}

void Group::compare_calls(const Checks& check, const std::string& call) {
  check_ok(check);
  ++call_count_;
  const bool is_common = all_equal(hash_of(call));
  check_ok(check);
  if (is_common) return;
  const std::vector<std::string> calls = network_->all_gather(call);
  const auto other = std::ranges::find_if(calls, [&](const std::string& its) { return its != calls[0]; });
  check.fail("every rank must make the same call, but rank 0 is at ", calls[0], ", and rank ",
             other - calls.begin(), " at ", *other);
}

std::optional<Group::Difference> Group::first_difference(const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) text.append(line).push_back('\n');
  if (all_equal(hash_of(text))) return std::nullopt;

  std::vector<std::istringstream> lists;
  for (const std::string& its : network_->all_gather(text)) lists.emplace_back(its);
  for (size_t position = 0;; ++position) {
    const std::string first = next_line(lists[0]);
    for (int rank = 1; rank < info().size; ++rank) {
      const std::string its = next_line(lists[rank]);
      if (its != first) return Difference{position, rank, first, its};
    }
  }
}

Group::CollectiveScope::~CollectiveScope() {
  group_.gpu_buckets_in_flight_ -= gpu_buckets_;
  if (has_ended_) return;
  // A single rank keeps nobody waiting, and can go on.
  if (group_.info().size == 1) {
    try {
      collectives_.wait();
      return;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the exception in flight says more.
    }
  }
  group_.state_ = State::broken;
}

void Group::CollectiveScope::send_bucket(const Tensors& gradients) {
  collectives_.start_all_reduce(gradients);
  if (gradients[0].device().is_cpu()) return;
  ++gpu_buckets_;
  ++group_.gpu_buckets_in_flight_;
}

}  // namespace backreel::detail
