#pragma once

#include <type_traits>
#include <utility>

namespace backreel::detail {

// Changes a setting until the end of a scope.
template <class T>
class Override {
 public:
  [[nodiscard]] Override(T& setting, std::type_identity_t<T> value)
      : setting_(setting), previous_(std::exchange(setting, std::move(value))) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { setting_ = previous_; }

 private:
  T& setting_;
  T previous_;
};

}  // namespace backreel::detail
