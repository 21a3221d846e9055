#pragma once

#include <backreel/creation.h>

#include "core/files/file_checks.h"

namespace checker {

namespace br = backreel;
using br::Tensor;
using br::detail::about;
using br::detail::message;
using br::detail::quote;

inline constexpr br::detail::Checks kChecks("backreel-check");

}  // namespace checker
