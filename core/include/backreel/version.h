#pragma once

// NOLINTBEGIN(modernize-macro-to-enum): the preprocessor cannot see an enum.
/// @{ The release, for the preprocessor. CHANGELOG.md says how to upgrade from each to the next.
#define BACKREEL_VERSION_MAJOR 0
#define BACKREEL_VERSION_MINOR 2
#define BACKREEL_VERSION_PATCH 0
/// @}
// NOLINTEND(modernize-macro-to-enum)
