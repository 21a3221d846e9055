#pragma once

#include <backreel/check.h>

#include <array>

#include "flags.h"
#include "names.h"

namespace checker {

// How one row of someone's indices stands to the reference's.
enum class Choice { same, other_order, other_tie, near_tie, wrong };

struct Tally {
  std::array<std::int64_t, 5> rows{};  // By Choice.
  std::string first_wrong;

  // `why` is for a wrong one.
  void add(Choice choice, const std::string& why = "");
  std::int64_t count(Choice choice) const { return rows[static_cast<std::size_t>(choice)]; }
};

// Gathers findings: a table with a row for each tensor, and remarks below it.
class Verdict {
 public:
  // The inputs' floats set the precision, unless a flag does.
  explicit Verdict(const Flags& flags, const br::Tensors& inputs = {});

  // These four do nothing where `actual` is undefined.

  // For an op's result, which may be off by a rounding of its own, and by the precision times `scale`. That
  // has a size for each element, or is undefined.
  void add_computed(const std::string& name, const Tensor& actual, const Tensor& expected,
                    const Tensor& scale = {});
  // For values of unknown origin, which pass within precision * (|expected| + scale).
  void add_similar(const std::string& name, const Tensor& actual, const Tensor& expected, double scale);
  // For values that are copied, not computed.
  void add_exact(const std::string& name, const Tensor& actual, const Tensor& expected);
  // Whether `actual` has the shape of `expected`, and is floats where that is. If not, that is a mismatch.
  bool fits(const std::string& name, const Tensor& actual, const Tensor& expected);

  void add_choices(const std::string& name, const br::Shape& shape, const Tally& tally);
  void add_failure(const std::string& name, const std::string& cause);
  void remark(const std::string& name, const std::string& text);

  // Returns whether all agreed.
  bool print(std::ostream& out) const;

 private:
  // That of the flags, where they give one.
  std::optional<br::Tolerance> given_tolerance() const;
  // Returns whether it passed.
  bool add(const std::string& name, const Tensor& actual, const Tensor& expected,
           const br::Tolerance& tolerance, const std::vector<double>& scales);

  const Flags& flags_;
  double inputs_precision_ = 0;
  br::CheckReport report_;
  std::string remarks_;
  bool has_failure_ = false;
};

}  // namespace checker
