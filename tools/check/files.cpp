#include <algorithm>
#include <cmath>
#include <cstring>
#include <ostream>

#include "commands.h"
#include "copy.h"
#include "layout.h"
#include "pieces.h"
#include "source.h"
#include "table.h"
#include "verdict.h"

namespace checker {
namespace {

using br::detail::describe;

bool is_loadable(const br::StoredTensor& stored) {
  return stored.dtype && stored.shape.size() <= br::Shape::kMaxRank;
}

bool have_same_bits(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         (a.numel() == 0 || std::memcmp(a.raw_data(), b.raw_data(), br::detail::byte_count(a)) == 0);
}

// Of up to about a million of the finite values other than zero, in ascending order.
std::vector<double> sample_sizes(const Tensor& values) {
  constexpr std::int64_t kPiece = 1 << 20;
  const auto step = static_cast<size_t>(values.numel() / kPiece) | 1U;
  std::vector<double> sizes;
  br::detail::for_each_piece({values}, kPiece, [&](const br::Tensors& pieces) {
    const auto piece = pieces[0].to_vector<double>();
    for (size_t i = 0; i < piece.size(); i += step) {
      if (std::isfinite(piece[i]) && piece[i] != 0) sizes.push_back(std::abs(piece[i]));
    }
  });
  std::ranges::sort(sizes);
  return sizes;
}

// The median size, without masks, which would hide every difference among the rest. A mask shows as large
// sizes that lie close together, and well above all others.
double typical_size(const Tensor& values) {
  constexpr double kLeastMask = 64;
  std::vector<double> sizes = sample_sizes(values);
  while (!sizes.empty() && sizes.back() >= kLeastMask) {
    const auto mask = std::ranges::lower_bound(sizes, sizes.back() / 4);
    if (mask != sizes.begin() && *(mask - 1) > *mask / 4) break;
    sizes.erase(mask, sizes.end());
  }
  return sizes.empty() ? 0 : sizes[(sizes.size() - 1) / 2];
}

// Returns whether they are identical.
bool compare_tensors(const std::string& name, const Tensor& actual, const Tensor& expected, bool strict,
                     Verdict& verdict) {
  const bool is_identical = have_same_bits(actual, expected);
  if (strict) {
    verdict.add_exact(name, actual, expected);
    if (!is_identical) verdict.add_failure(name, "its bits differ");
  } else {
    verdict.add_similar(name, actual, expected, typical_size(expected));
  }
  if (actual.dtype() != expected.dtype()) {
    verdict.remark(name, message("it is ", actual.dtype(), ", beside ", expected.dtype()));
  }
  return is_identical;
}

}  // namespace

bool compare_files(const Flags& flags, std::ostream& out) {
  const Source actual(flags.path);
  const Source expected(flags.expected_path);
  Verdict verdict(flags);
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
  return true;
}

}  // namespace checker
