#pragma once

#include <backreel/check.h>

#include <array>

#include "autograd/check/comparison.h"
#include "tools/check/case.h"
#include "tools/check/common.h"
#include "tools/check/flags.h"

namespace checker {

// How one row of someone's indices compares with the reference's, from best to worst.
enum class Choice { same, other_order, other_tie, near_tie, wrong };

struct Tally {
  std::array<std::int64_t, 5> rows{};  // By Choice.
  std::string first_wrong;

  // `why` is for a wrong one.
  void add(Choice choice, const std::string& why = "");
  std::int64_t count(Choice choice) const { return rows[static_cast<std::size_t>(choice)]; }
};

struct Remark {
  std::string name, text;
};

// Gathers findings: a table with a row for each tensor, and remarks below it.
class Verdict {
 public:
  // Puts a row-major position into words.
  using Place = std::function<std::string(std::int64_t)>;

  explicit Verdict(const Flags& flags) : flags_(flags) {}
  // The inputs' floats set the precision, unless a flag does.
  Verdict(const Flags& flags, const Case& given);

  // These five do nothing where `actual` is undefined.

  // For an op's result, which may be off by a rounding of its own, and by the precision times `scale`. That
  // has a size for each element, or is undefined. With `place`, it says where the first and last mismatch
  // are.
  void add_computed(const std::string& name, const Tensor& actual, const Tensor& expected,
                    const Tensor& scale = {}, const Place& place = {});
  // The same for sums, whose scale is the L2 norm of their terms. They must also be right on average.
  void add_sums(const std::string& name, const Tensor& actual, const Tensor& expected, const Tensor& scale);
  // For values of unknown origin, which pass within precision * (|expected| + their typical size).
  void add_similar(const std::string& name, const Tensor& actual, const Tensor& expected);
  // For values that are copied, not computed.
  void add_exact(const std::string& name, const Tensor& actual, const Tensor& expected);
  // Whether `actual` has the shape of `expected`, and is floats where that is. If not, that is a mismatch.
  bool check_shape(const std::string& name, const Tensor& actual, const Tensor& expected);

  // The error that add_computed() allows each of these f64 values, where they were computed but not stored.
  Tensor allowance(const Tensor& expected, const Tensor& scale) const;

  void add_choices(const std::string& name, const br::Shape& shape, const Tally& tally);
  void add_failure(const std::string& name, const std::string& cause);
  void remark(const std::string& name, const std::string& text);
  void remark_unread(const std::vector<std::string>& files);

  // Returns whether all agreed. Throws if there was nothing to judge.
  bool print(std::ostream& out) const;

 private:
  // That of the flags, where they give one.
  std::optional<br::Tolerance> given_tolerance() const;
  void add(const std::string& name, const Tensor& actual, const Tensor& expected,
           const br::detail::Mismatches& found);
  br::detail::Mismatches mismatches_of_computed(const Tensor& actual, const Tensor& expected,
                                                const Tensor& scale) const;
  // The same, with a hint at the precision.
  void add_result(const std::string& name, const Tensor& actual, const Tensor& expected,
                  const br::detail::Mismatches& found);

  const Flags& flags_;
  double inputs_precision_ = 0;
  std::vector<br::CheckReport::Row> rows_;
  std::vector<Remark> remarks_;
  bool has_failure_ = false;
};

}  // namespace checker
