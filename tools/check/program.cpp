#include "tools/check/program.h"

#include <algorithm>
#include <ostream>

#include "tools/check/commands.h"
#include "tools/check/json.h"

namespace checker {

int run(const std::vector<std::string>& arguments, std::ostream& out, std::ostream& errors) {
  try {
    const std::optional<Flags> flags = parse_flags(arguments, out);
    const bool passed = !flags || flags->command(*flags, out);
    kChecks.that(out.flush().good(), "cannot write the result");
    return passed ? 0 : 1;
  } catch (const std::exception& error) {
    const std::string cause = br::printable(error.what());
    errors << (cause.starts_with(kChecks.op()) ? "" : message(kChecks.op(), ": ")) << cause << '\n';
    // From the arguments, since they may be what could not be parsed.
    if (std::ranges::count(arguments, "--json") > 0) print_json_error(out, cause);
    return 2;
  }
}

}  // namespace checker
