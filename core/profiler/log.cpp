#include "core/profiler/log.h"

#include <algorithm>
#include <iomanip>
#include <ostream>
#include <set>

#include "core/runtime/backends.h"
#include "core/util/message.h"
#include "core/util/text.h"

namespace backreel::detail {
namespace {

constexpr size_t kMaxEvents = 1'000'000;

double in_seconds(ProfileClock::duration length) { return std::chrono::duration<double>(length).count(); }

int track_of_gpu(int index) { return -1 - index; }

// Perfetto shows the host and the GPUs as two processes.
std::string track_fields(int track) {
  return message(R"("pid":)", track < 0 ? 2 : 1, R"(,"tid":)", track < 0 ? 1000 - track : track + 1);
}

}  // namespace

double ProfileLog::Timeline::advance_to(const std::shared_ptr<const Event>& event) {
  if (last) seconds_at_last += event->seconds_since(*last);
  last = event;
  return seconds_at_last;
}

void ProfileLog::add(const HostCall& call) {
  if (call.start < start_) return;
  OpProfile& op = row(call.op);
  ++op.calls;
  op.host_seconds += in_seconds(call.own_length);
  op.bytes += call.bytes;
  keep({&op, call.thread, seconds_at(call.start), in_seconds(call.length), call.bytes});
}

void ProfileLog::add(const QueuedWork& work) {
  Timeline& timeline = timelines_[work.device.index()];
  timeline.queued.push_back(work);
  // Querying an event costs host time, so only those that have probably completed are queried.
  constexpr size_t kLag = 4096;
  while (timeline.queued.size() > kLag && timeline.queued.front().end->has_passed()) resolve_oldest(timeline);
}

void ProfileLog::add_cpu_work(const OpKey& op, ProfileClock::duration length) {
  row(op).device_seconds += in_seconds(length);
}

void ProfileLog::finish() {
  for (auto& [index, timeline] : timelines_) {
    while (!timeline.queued.empty()) resolve_oldest(timeline);
    const double on_gpu = timeline.advance_to(runtime(Device::cuda(index)).now());
    const double shift = seconds_at(ProfileClock::now()) - on_gpu;
    for (TraceEvent& event : events_) event.start += event.track == track_of_gpu(index) ? shift : 0;
  }
  timelines_.clear();
}

std::vector<OpProfile> ProfileLog::ops() const {
  std::vector<OpProfile> ops;
  ops.reserve(rows_.size());
  for (const auto& [key, op] : rows_) ops.push_back(op);
  std::ranges::stable_sort(ops, std::greater{},
                           [](const OpProfile& op) { return std::pair{op.device_seconds, op.host_seconds}; });
  return ops;
}

void ProfileLog::write_trace(std::ostream& out) const {
  out << R"({"displayTimeUnit":"ns","traceEvents":[)" << '\n'
      << R"({"ph":"M","name":"process_name","pid":1,"args":{"name":"host"}},)" << '\n'
      << R"({"ph":"M","name":"process_name","pid":2,"args":{"name":"GPUs"}})";
  std::set<int> named;
  for (const auto& [op, track, start, seconds, bytes] : events_) {
    if (named.insert(track).second) {
      out << message(",\n", R"({"ph":"M","name":"thread_name",)", track_fields(track), R"(,"args":{"name":")",
                     track < 0 ? "cuda:" : "thread ", track < 0 ? track_of_gpu(track) : track, R"("}})");
    }
    out << message(",\n", R"({"ph":"X","name":)", json_string(display_name(op->name, op->backward)), ',',
                   track_fields(track), std::fixed, std::setprecision(3), R"(,"ts":)", start * 1e6,
                   R"(,"dur":)", seconds * 1e6, track < 0 ? "" : message(R"(,"args":{"bytes":)", bytes, '}'),
                   '}');
  }
  out << "\n]}\n";
}

OpProfile& ProfileLog::row(const OpKey& op) {
  const auto [place, is_new] = rows_.try_emplace(op);
  if (is_new) place->second = {.name = op.first, .backward = op.second};
  return place->second;
}

void ProfileLog::keep(const TraceEvent& event) {
  if (events_.size() < kMaxEvents) events_.push_back(event);
}

void ProfileLog::resolve_oldest(Timeline& timeline) {
  const QueuedWork& work = timeline.queued.front();
  const double start = timeline.advance_to(work.start);
  const double seconds = timeline.advance_to(work.end) - start;
  OpProfile& op = row(work.op);
  op.device_seconds += seconds;
  keep({&op, track_of_gpu(work.device.index()), start, seconds, 0});
  timeline.queued.pop_front();
}

double ProfileLog::seconds_at(ProfileClock::time_point time) const { return in_seconds(time - start_); }

}  // namespace backreel::detail
