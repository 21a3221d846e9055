#pragma once

/// The release, for `#if`. CHANGELOG.md has the steps from each to the next.
// NOLINTBEGIN(modernize-macro-to-enum): the preprocessor cannot see an enum.
#define BACKREEL_VERSION_MAJOR 0
#define BACKREEL_VERSION_MINOR 2
#define BACKREEL_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)
