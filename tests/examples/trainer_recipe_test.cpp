#include "examples/train_language_model/recipe.h"
#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

CPU_TEST("trainer: a run on the default text does not go on with another build's") {
  const TemporaryFile file;
  const auto save_with_text = [&](const std::string& fingerprint) {
    Metadata metadata = SafetensorsFile(sample("trainer_v1.safetensors")).metadata();
    metadata["text"] = fingerprint;
    save_safetensors(file.path(), load_safetensors(sample("trainer_v1.safetensors")), {metadata});
  };
  lm::Flags flags;
  const auto text_after = [&](const char* text) { return lm::resumed_recipe(file.path(), flags, text).text; };
  // Format 1 has no hash of it.
  save_with_text("own");
  const std::string first = text_after("first");
  save_with_text(first);
  CHECK(text_after("first") == first);
  CHECK_THROWS_WITH(text_after("second"),
                    ("'" + file.path() +
                     "' was started on the default text of another build. Resume it that way, "
                     "name another checkpoint, or add --change text")
                        .c_str());
  flags.changes = {"text"};
  CHECK(text_after("second") != first);
}

}  // namespace
}  // namespace backreel::testing
