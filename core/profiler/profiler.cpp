#include <backreel/profiler.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <system_error>

#include "core/profiler/log.h"
#include "core/runtime/capture.h"
#include "core/util/fork.h"
#include "core/util/message.h"
#include "core/util/table.h"

namespace backreel {
namespace {

using namespace detail;

TableRow row_of(const OpProfile& op) {
  const auto number = [](double value, int places) {
    return message(std::fixed, std::setprecision(places), std::setw(10), value);
  };
  const auto bytes = static_cast<double>(op.bytes);
  return {display_name(op.name, op.backward),
          number(static_cast<double>(op.calls), 0),
          number(op.host_seconds * 1e3, 3),
          number(op.device_seconds * 1e3, 3),
          number(bytes / 1e6, 1),
          op.device_seconds > 0 && op.bytes > 0 ? number(bytes / op.device_seconds / 1e9, 0) : ""};
}

// The profiler that the environment asks for. It is never destroyed.
struct WholeProgram {
  std::string trace_path;  // Empty for none.
  Profiler profiler = {};
  int process = fork_depth();  // A child must not write over its parent's trace.
};
constinit std::atomic<WholeProgram*> whole_program = nullptr;

void report_whole_program() try {
  WholeProgram* program = whole_program.exchange(nullptr);
  if (program == nullptr || program->process != fork_depth()) return;
  const Profile profile = program->profiler.stop();
  std::cerr << profile;
  if (program->trace_path.empty()) return;
  std::ofstream file(program->trace_path);
  if (file) profile.write_trace(file);
  if (file) file.close();
  if (!file) {
    throw std::system_error(errno, std::generic_category(), "cannot write '" + program->trace_path + "'");
  }
} catch (const std::exception& error) {
  std::cerr << "BACKREEL_PROFILE: " << error.what() << '\n';
}

}  // namespace

void detail::start_profiler_from_environment() {
  const char* variable = std::getenv("BACKREEL_PROFILE");
  const std::string setting = variable == nullptr ? "" : variable;
  if (setting.empty() || setting == "0") return;
  whole_program = new WholeProgram{.trace_path = setting == "1" ? "" : setting};
  std::atexit(report_whole_program);
}

void detail::report_before_gpu_ends() {
  made_once([] { return whole_program != nullptr && std::atexit(report_whole_program) == 0; });
}

Profile::Profile(std::shared_ptr<const ProfileLog> log) : log_(std::move(log)), ops_(log_->ops()) {}

void Profile::write_trace(std::ostream& out) const { log_->write_trace(out); }

std::ostream& operator<<(std::ostream& out, const Profile& profile) {
  std::vector<TableRow> rows{{"op", "     calls", "   host ms", " device ms", "        MB", "      GB/s"}};
  OpProfile total{.name = "total"};
  for (const OpProfile& op : profile.ops()) {
    rows.push_back(row_of(op));
    total.calls += op.calls;
    total.host_seconds += op.host_seconds;
    total.device_seconds += op.device_seconds;
    total.bytes += op.bytes;
  }
  rows.push_back(row_of(total));
  return out << format_table(rows);
}

Profiler::Profiler() : log_(std::make_shared<ProfileLog>()) { start_logging(*log_); }

Profiler::~Profiler() { stop_logging(*log_); }

Profile Profiler::stop() {
  refuse_waiting_in_capture("Profiler::stop");
  stop_logging(*log_);
  log_->finish();
  return Profile(log_);
}

}  // namespace backreel
