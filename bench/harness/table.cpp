#include <iomanip>
#include <ostream>

#include "bench/harness/format.h"
#include "bench/harness/report.h"

namespace bench {
namespace {

std::string decimal(double value, int places) { return text(std::fixed, std::setprecision(places), value); }

std::string with_three_digits(double value) {
  return value < 10 ? text(std::showpoint, std::setprecision(3), value) : decimal(value, 1);
}

std::string with_unit(const Rate& rate) { return text(with_three_digits(rate.value), ' ', rate.unit); }

std::string with_memory(const std::string& note, const std::optional<Memory>& memory) {
  if (!memory) return note;
  const auto mib = [](std::size_t bytes) { return decimal(in_mib(bytes), 1); };
  const std::string parts =
      text(": ", mib(memory->state), " weights and optimizer, ", mib(memory->gradients), " gradients");
  return text(note, note.empty() ? "" : "; ", "peak ", mib(memory->peak), " MiB",
              memory->state > 0 ? parts : "");
}

std::string shape_heading(const Benchmark& benchmark) { return joined(benchmark.axes, " x "); }

class Table : public Report {
 public:
  Table(std::ostream& out, const Machine& machine, std::vector<Case> cases)
      : out_(out), cases_(std::move(cases)) {
    out_ << machine.device() << ": " << machine.hardware() << '\n' << std::flush;
  }

  void add(const Case& c, const Measurement& measurement) override {
    begin_section(*c.benchmark);
    for (const Timing& pass : measurement.passes) {
      print({.name = label(c),
             .shape = joined(c.shape, "x"),
             .pass = pass.name,
             .time = decimal(pass.microseconds, 1),
             .rate = with_unit(measurement.rate(pass)),
             .floor = measurement.floor().name,
             .floor_time = decimal(measurement.floor().microseconds, 1),
             .share = decimal(100 * measurement.share_of_floor(pass), 1) + '%',
             .note = with_memory(measurement.note, pass.memory)});
    }
  }

  void add_failure(const Case& c, const std::string&) override {
    begin_section(*c.benchmark);
    print({.name = label(c), .shape = joined(c.shape, "x"), .pass = "FAILED"});
  }

 private:
  struct Row {
    std::string name, shape, pass;
    std::string time = {}, rate = {}, floor = {}, floor_time = {}, share = {}, note = {};
  };

  void begin_section(const Benchmark& benchmark) {
    if (section_ == &benchmark) return;
    section_ = &benchmark;
    name_width_ = benchmark.name.size();
    shape_width_ = shape_heading(benchmark).size();
    for (const Case& c : cases_) {
      if (c.benchmark != &benchmark) continue;
      name_width_ = std::max(name_width_, label(c).size());
      shape_width_ = std::max(shape_width_, joined(c.shape, "x").size());
    }
    out_ << '\n';
    print({benchmark.name, shape_heading(benchmark), "pass", "time us", "rate", "floor", "floor us", "share",
           "note"});
  }

  void print(const Row& row) {
    using std::setw;
    std::string line = text(std::left, setw(name_width_ + 2), row.name, setw(shape_width_ + 2), row.shape,
                            setw(12), row.pass, std::right, setw(11), row.time, setw(18), row.rate, setw(8),
                            row.floor, setw(11), row.floor_time, setw(8), row.share, "  ", row.note);
    line.erase(line.find_last_not_of(' ') + 1);
    out_ << line << '\n' << std::flush;
  }

  std::ostream& out_;
  std::vector<Case> cases_;
  const Benchmark* section_ = nullptr;
  std::size_t name_width_ = 0, shape_width_ = 0;
};

}  // namespace

std::unique_ptr<Report> table_report(std::ostream& out, const Machine& machine,
                                     const std::vector<Case>& cases) {
  return std::make_unique<Table>(out, machine, cases);
}

}  // namespace bench
