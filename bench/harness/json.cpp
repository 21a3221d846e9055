// The JSON file and the peer protocol. docs/guide/benchmarking.md lists their fields.
#include <backreel/threads.h>

#include <nlohmann/json.hpp>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "bench/harness/format.h"
#include "bench/harness/report.h"

namespace bench {
namespace {

using Json = nlohmann::ordered_json;

Json describe_run(const Machine& machine, const Flags& flags) {
  return {{"device", text(machine.device())},
          {"hardware", machine.hardware()},
          {"threads", br::num_threads()},
          {"seed", flags.seed},
          {"cpu_turn_seconds", flags.budget.cpu_turn_seconds},
          {"gpu_turn_seconds", flags.budget.gpu_turn_seconds}};
}

Json describe_case(const Case& c) {
  Json shape;
  for (std::size_t axis = 0; axis < c.shape.size(); ++axis) shape[c.benchmark->axes[axis]] = c.shape[axis];
  Json description{{"op", c.benchmark->name}, {"case", c.name},         {"variant", c.variant},
                   {"dtype", text(c.dtype)},  {"switches", c.switches}, {"shape", shape}};
  if (!c.config.empty()) description["config"] = c.config;
  if (!c.table.empty()) description["table"] = c.table;
  return description;
}

Json describe_failure(const Case& c, const std::string& error) {
  Json failure = describe_case(c);
  failure["error"] = error;
  return failure;
}

// One for each pass.
Json describe_results(const Case& c, const Measurement& measurement) {
  Json floors;
  for (const Timing& floor : measurement.floors) floors[floor.name] = floor.microseconds;
  Json results;
  for (const Timing& pass : measurement.passes) {
    Json result = describe_case(c);
    result.update({{"pass", pass.name},
                   {"time_us", pass.microseconds},
                   {"rate", measurement.rate(pass).value},
                   {"rate_unit", measurement.rate(pass).unit},
                   {"floor", measurement.floor().name},
                   {"floor_us", measurement.floor().microseconds},
                   {"share", measurement.share_of_floor(pass)},
                   {"floors_us", floors},
                   {"rounds", measurement.rounds},
                   {"note", measurement.note},
                   {"group_sizes", measurement.group_sizes}});
    if (pass.memory) {
      result["memory_mib"] = {{"peak", in_mib(pass.memory->peak)},
                              {"state", in_mib(pass.memory->state)},
                              {"gradients", in_mib(pass.memory->gradients)}};
    }
    results.push_back(result);
  }
  return results;
}

class JsonFile : public Report {
 public:
  JsonFile(std::string path, Json run) : path_(std::move(path)), document_(std::move(run)) {
    document_["results"] = Json::array();
    document_["failures"] = Json::array();
    save();
  }

  void add(const Case& c, const Measurement& measurement) override {
    for (const Json& result : describe_results(c, measurement)) document_["results"].push_back(result);
    save();
  }

  void add_failure(const Case& c, const std::string& error) override {
    document_["failures"].push_back(describe_failure(c, error));
    save();
  }

 private:
  void save() const {
    std::ofstream file(path_);
    file << document_.dump(1) << '\n' << std::flush;
    if (!file) throw std::runtime_error(text("cannot write '", path_, "': ", std::strerror(errno)));
  }

  std::string path_;
  Json document_;
};

class Peer : public Report {
 public:
  Peer(std::istream& in, std::ostream& out, const Json& run) : in_(in), out_(out) { send("run", run); }

  TimedCall begin_case(const Case& c, const Fixture& fixture) override {
    Json description = describe_case(c);
    description["group_sizes"] = fixture.group_sizes;
    ask("case", description);
    return [this] { return ask("turn", nullptr); };
  }

  void add(const Case& c, const Measurement& measurement) override {
    send("results", describe_results(c, measurement));
  }

  void add_failure(const Case& c, const std::string& error) override {
    send("failure", describe_failure(c, error));
  }

 private:
  void send(const char* event, const Json& body) {
    out_ << Json{{"event", event}, {"body", body}}.dump() << '\n' << std::flush;
  }

  // Leaves the device to the peer until it answers with the microseconds that it timed.
  double ask(const char* event, const Json& body) {
    send(event, body);
    std::string line;
    if (!std::getline(in_, line)) throw std::runtime_error("the peer stopped answering");
    const Json reply = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!reply.is_number()) {
      throw std::runtime_error(text("the peer must answer with a number, not '", line, "'"));
    }
    return reply.get<double>();
  }

  std::istream& in_;
  std::ostream& out_;
};

}  // namespace

std::unique_ptr<Report> json_report(const std::string& path, const Machine& machine, const Flags& flags) {
  return std::make_unique<JsonFile>(path, describe_run(machine, flags));
}

std::unique_ptr<Report> peer_report(std::istream& in, std::ostream& out, const Machine& machine,
                                    const Flags& flags) {
  return std::make_unique<Peer>(in, out, describe_run(machine, flags));
}

}  // namespace bench
