#include <cstring>
#include <ostream>

#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/util/table.h"
#include "tools/check/commands.h"
#include "tools/check/json.h"
#include "tools/check/source.h"
#include "tools/check/verdict.h"

namespace checker {
namespace {

using br::detail::describe;

bool have_same_bits(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         (a.numel() == 0 || std::memcmp(a.raw_data(), b.raw_data(), br::detail::byte_count(a)) == 0);
}

// Returns whether they are identical.
bool compare_tensors(const std::string& name, const Tensor& actual, const Tensor& expected, bool strict,
                     Verdict& verdict) {
  const bool is_identical = have_same_bits(actual, expected);
  if (strict) {
    verdict.add_exact(name, actual, expected);
    if (!is_identical) verdict.add_failure(name, "its bits differ");
  } else {
    verdict.add_similar(name, actual, expected);
  }
  if (actual.dtype() != expected.dtype()) {
    verdict.remark(name, message("it is ", actual.dtype(), ", beside ", expected.dtype()));
  }
  return is_identical;
}

}  // namespace

bool compare_files(const Flags& flags, std::ostream& out) {
  const Source actual(flags.path, flags.tensors);
  const Source expected(flags.expected_path, flags.expected_tensors);
  Verdict verdict(flags);
  for (const Source* source : {&actual, &expected}) verdict.remark_unread(source->unread());
  std::int64_t identical = 0;
  for (const auto& [name, stored] : expected.tensors()) {
    const auto found = actual.tensors().find(name);
    if (found == actual.tensors().end()) {
      verdict.add_failure(name, "it is missing from " + quote(flags.path));
    } else if (!is_loadable(found->second) || !is_loadable(stored)) {
      verdict.add_failure(name,
                          message("cannot compare ", describe(found->second), " with ", describe(stored),
                                  ", for a dtype that backreel lacks or too many axes"));
    } else if (compare_tensors(name, actual.load(name), expected.load(name), flags.strict, verdict)) {
      ++identical;
    }
  }
  for (const auto& [name, stored] : actual.tensors()) {
    if (!expected.tensors().contains(name)) verdict.add_failure(name, "it is only in " + quote(flags.path));
  }
  verdict.remark("identical", message(identical, " of ", expected.tensors().size(), " tensors"));
  return verdict.print(out);
}

bool list_file(const Flags& flags, std::ostream& out) {
  const Source source(flags.path);
  if (flags.json) {
    print_json_listing(out, source);
    return true;
  }
  std::vector<br::detail::TableRow> rows{{"tensor", "stored as", "loads as", "shape", "bytes"}};
  std::uint64_t total = 0;
  for (const auto& [name, stored] : source.tensors()) {
    rows.push_back({br::printable(name), br::printable(stored.stored_dtype),
                    stored.dtype && is_loadable(stored) ? message(*stored.dtype) : "-",
                    br::detail::format_shape(stored.shape), message(stored.bytes)});
    total += stored.bytes;
  }
  out << br::detail::format_table(rows) << message(source.tensors().size(), " tensors, ", total, " bytes\n");
  for (const auto& [key, value] : source.metadata()) {
    out << "metadata " << br::printable(key) << ": " << br::printable(value) << '\n';
  }
  if (!source.unread().empty()) out << "not read: " << quoted_list(source.unread()) << '\n';
  return true;
}

}  // namespace checker
