#pragma once

#include <iosfwd>
#include <memory>

#include "bench/harness/flags.h"
#include "bench/harness/measure.h"

namespace bench {

// Where results go, each as soon as it is known.
class Report {
 public:
  Report() = default;
  Report(const Report&) = delete;
  Report& operator=(const Report&) = delete;
  virtual ~Report() = default;

  virtual void add(const Case& c, const Measurement& measurement) = 0;
  virtual void add_failure(const Case& c, const std::string& error) = 0;
  // Called once a case has passed its check. The peer's report returns a call to time beside ours.
  virtual TimedCall begin_case(const Case&, const Fixture&) { return {}; }
};

// A table for people. The cases set its columns' widths.
std::unique_ptr<Report> table_report(std::ostream& out, const Machine& machine,
                                     const std::vector<Case>& cases);

// A JSON file, which is valid after every case. Throws at once if it cannot be written.
std::unique_ptr<Report> json_report(const std::string& path, const Machine& machine, const Flags& flags);

// Lines of JSON for another program, which times its own version of each case, interleaved with ours.
std::unique_ptr<Report> peer_report(std::istream& in, std::ostream& out, const Machine& machine,
                                    const Flags& flags);

}  // namespace bench
