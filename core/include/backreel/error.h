#pragma once

#include <stdexcept>

namespace backreel {

/// Base of everything the library throws. The message reads "op: what it needed and what it got".
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An allocation failed, even after the device's cache was emptied. The program can free tensors and go on.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

}  // namespace backreel
