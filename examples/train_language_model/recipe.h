#pragma once

#include "flags.h"

namespace lm {

// What a run was started with. Its checkpoint remembers this, so resuming needs no other flag than --text.
struct Recipe {
  std::string size_name;
  Size size;
  br::DType dtype;
  std::uint64_t seed;
  // Its length and hash. That of the default, which changes from one build to the next, starts with "own".
  std::string text;
};

Recipe new_recipe(const Flags& flags, std::string_view text, br::Device device);

// The model's dimensions and dtype are left out, since its parameters show them.
br::Metadata metadata_for(const Recipe& recipe);
Recipe stored_recipe(const std::string& checkpoint);

// The stored one, with what --change names. Throws if anything else asks for another run.
Recipe resumed_recipe(const std::string& checkpoint, const Flags& flags, std::string_view text);

}  // namespace lm
