#pragma once

/// The release, for `#if`. A program written for one works with every later one, once it is compiled again.
// NOLINTBEGIN(modernize-macro-to-enum): the preprocessor cannot see an enum.
#define BACKREEL_VERSION_MAJOR 0
#define BACKREEL_VERSION_MINOR 1
#define BACKREEL_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)
