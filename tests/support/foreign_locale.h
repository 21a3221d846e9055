#pragma once

#include <locale>
#include <string>

namespace backreel::testing {

// While one lives, the global locale writes 1234.5 as 1.234,5.
class ForeignLocale {
 public:
  ForeignLocale() = default;
  ForeignLocale(const ForeignLocale&) = delete;
  ForeignLocale& operator=(const ForeignLocale&) = delete;
  ~ForeignLocale() { std::locale::global(before_); }

 private:
  struct Continental : std::numpunct<char> {
   protected:
    char do_decimal_point() const override { return ','; }
    char do_thousands_sep() const override { return '.'; }
    std::string do_grouping() const override { return "\3"; }
  };

  std::locale before_ = std::locale::global({std::locale::classic(), new Continental});
};

}  // namespace backreel::testing
