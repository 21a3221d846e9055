#pragma once

#include <stdexcept>

namespace backreel {

/// Base of everything the library throws. The message reads "op: what it needed and what it got".
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A device had no room, even after its cache was emptied. The program can free tensors and go on.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

}  // namespace backreel
