#include "bench/harness/program.h"

#include <backreel/memory.h>
#include <backreel/random.h>

#include <ostream>

#include "bench/harness/checking.h"
#include "bench/harness/format.h"
#include "bench/harness/report.h"

namespace bench {
namespace {

using Reports = std::vector<std::unique_ptr<Report>>;

void print_error(const Console& console, std::string_view problem) {
  console.err << "backreel_bench: " << problem << '\n';
}

// The last one goes to the console. The file is first, so that a bad path stops the run before any output.
Reports open_reports(const std::vector<Case>& cases, const Machine& machine, const Flags& flags,
                     const Console& console) {
  Reports reports;
  if (flags.json_path) reports.push_back(json_report(*flags.json_path, machine, flags));
  reports.push_back(flags.peer ? peer_report(console.in, console.out, machine, flags)
                               : table_report(console.out, machine, cases));
  return reports;
}

void run_case(const Case& c, Machine& machine, const Flags& flags, const Reports& reports) {
  br::manual_seed(flags.seed);  // A case gets the same data whichever others run.
  const Fixture fixture = c.benchmark->set_up(c, machine);
  fixture.check(fixture.answer());
  br::empty_cache(machine.device());  // A peer may need the memory that the check used.
  const Measurement measurement =
      measure(fixture, machine, flags.budget, reports.back()->begin_case(c, fixture));
  for (const auto& report : reports) report->add(c, measurement);
}

}  // namespace

bool run_cases(const std::vector<Case>& cases, Machine& machine, const Flags& flags, const Console& console) {
  const Reports reports = open_reports(cases, machine, flags, console);
  bool all_timed = true;
  for (const Case& c : cases) {
    const auto fail = [&](const std::exception& error) {
      all_timed = false;
      for (const auto& report : reports) report->add_failure(c, error.what());
      print_error(console, text(full_label(c), ": ", error.what()));
    };
    try {
      run_case(c, machine, flags, reports);
    } catch (const WrongAnswer& error) {
      fail(error);
    } catch (const br::OutOfMemory& error) {
      fail(error);
    } catch (const std::exception& error) {
      throw std::runtime_error(text(full_label(c), ": ", error.what()));
    }
    br::empty_cache(machine.device());
  }
  return all_timed;
}

int run_program(const Names& arguments, const Console& console) try {
  const std::optional<Flags> flags = parse_flags(arguments, console.out);
  if (!flags) return 0;
  const br::Device device = br::Device::parse(flags->device);
  const std::vector<Case> cases = select_cases(flags->selection, device, flags->seed);
  if (flags->list) {
    for (const Case& c : cases) console.out << full_label(c) << '\n';
    return 0;
  }
  return run_cases(cases, *machine_for(device), *flags, console) ? 0 : 1;
} catch (const std::exception& error) {
  print_error(console, error.what());
  return 1;
}

}  // namespace bench
