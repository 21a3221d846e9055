#include "recipe.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <stdexcept>
#include <utility>

namespace lm {
namespace {

std::string fingerprint(const Flags& flags, std::string_view text) {
  return (flags.text ? "" : "own, ") + std::to_string(text.size()) + " bytes, hash " +
         std::to_string(hash_of(text));
}

std::string shortest_digits(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

// A checkpoint's header, which may be from another program.
class Stored {
 public:
  explicit Stored(const std::string& path) : path_(path), file_(path) {}

  const std::string& text(const std::string& key) const {
    require(file_.metadata().contains(key), key);
    return file_.metadata().at(key);
  }

  template <class Number>
  Number number(const std::string& key, Number min) const {
    const std::string& digits = text(key);
    Number value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    require(error == std::errc{} && end == digits.data() + digits.size() && value >= min, key);
    return value;
  }

  // The default is not written down.
  Mixer mixer() const {
    if (!file_.metadata().contains("mixer")) return Mixer::shift;
    require(named_mixers().contains(text("mixer")), "mixer");
    return named_mixers().at(text("mixer"));
  }

  bool has(const std::string& name) const { return file_.tensors().contains(name); }

  const br::StoredTensor& tensor(const std::string& name, std::size_t rank) const {
    require(has(name) && file_.tensors().at(name).shape.size() == rank && file_.tensors().at(name).bytes > 0,
            name);
    return file_.tensors().at(name);
  }

  void require_shape(const std::string& name, const std::vector<std::int64_t>& shape) const {
    require(tensor(name, shape.size()).shape == shape && tensor(name, shape.size()).dtype, name);
  }

 private:
  void require(bool holds, const std::string& what) const {
    if (holds) return;
    const auto version = file_.metadata().find("backreel/version");
    const std::string format =
        version != file_.metadata().end() ? ", of format version " + version->second + "," : "";
    throw std::runtime_error("'" + path_ + "'" + format +
                             " is not a checkpoint that this release of the trainer knows: its '" + what +
                             "' is missing or wrong");
  }

  std::string path_;
  br::SafetensorsFile file_;
};

}  // namespace

Recipe new_recipe(const Flags& flags, std::string_view text, br::Device device) {
  const std::string size_name = flags.size.value_or("tiny");
  Size size = named_sizes().at(size_name);
  size.mixer = named_mixers().at(flags.mixer.value_or(name_of(size.mixer)));
  size.steps = flags.steps.value_or(size.steps);
  size.batch = flags.batch.value_or(size.batch);
  return {size_name, size, device.is_cuda() ? br::bf16 : br::f32, flags.seed.value_or(0),
          fingerprint(flags, text)};
}

br::Metadata metadata_for(const Recipe& recipe) {
  br::Metadata metadata{{"size", recipe.size_name},
                        {"batch", std::to_string(recipe.size.batch)},
                        {"length", std::to_string(recipe.size.length)},
                        {"steps", std::to_string(recipe.size.steps)},
                        {"rate", shortest_digits(recipe.size.rate)},
                        {"seed", std::to_string(recipe.seed)},
                        {"text", recipe.text}};
  if (recipe.size.mixer != Mixer::shift) metadata["mixer"] = name_of(recipe.size.mixer);
  return metadata;
}

Recipe stored_recipe(const std::string& checkpoint) {
  const Stored stored(checkpoint);
  const br::StoredTensor& up = stored.tensor("layers.0.up", 3);
  const Mixer mixer = stored.mixer();
  const std::string square = mixer == Mixer::shift ? "mix" : name_of(mixer) + ".o_proj.weight";
  // A model is built before the rest is checked, so it must not be far larger than the file.
  std::int64_t layers = 0;
  for (std::string layer = "layers.0."; stored.has(layer + "up");
       layer = "layers." + std::to_string(++layers) + ".") {
    stored.require_shape(layer + "up", up.shape);
    stored.require_shape(layer + square, {up.shape[1], up.shape[1]});
  }
  return {.size_name = stored.text("size"),
          .size = {.width = up.shape[1],
                   .layers = layers,
                   .experts = up.shape[0],
                   .hidden = up.shape[2],
                   .batch = stored.number<std::int32_t>("batch", 1),
                   .length = stored.number<std::int32_t>("length", 1),
                   .steps = stored.number<std::int64_t>("steps", 1),
                   .rate = stored.number<double>("rate", 0),
                   .mixer = mixer},
          .dtype = up.dtype.value_or(br::f32),
          .seed = stored.number<std::uint64_t>("seed", 0),
          .text = stored.text("text")};
}

Recipe resumed_recipe(const std::string& checkpoint, const Flags& flags, std::string_view text) {
  Recipe recipe = stored_recipe(checkpoint);
  const auto require = [&](bool holds, const std::string& start, const std::string& change = "") {
    if (holds || std::ranges::find(flags.changes, change) != flags.changes.end()) return;
    throw std::runtime_error("'" + checkpoint + "' was started " + start + ". Resume it that way, " +
                             (change.empty() ? "or name another checkpoint"
                                             : "name another checkpoint, or add --change " + change));
  };
  require(flags.size.value_or(recipe.size_name) == recipe.size_name, "with --size " + recipe.size_name);
  const std::string mixer = name_of(recipe.size.mixer);
  require(flags.mixer.value_or(mixer) == mixer, "with --mixer " + mixer);
  require(flags.seed.value_or(recipe.seed) == recipe.seed, "with --seed " + std::to_string(recipe.seed));

  const std::string stored_text = std::exchange(recipe.text, fingerprint(flags, text));
  const std::string on_own_text = flags.text ? "without --text" : "on the default text of another build";
  // Format 1 has no hash of the default text.
  require(recipe.text == stored_text || (stored_text == "own" && !flags.text),
          stored_text.starts_with("own") ? on_own_text : "with a --text of " + stored_text, "text");

  const auto take = [&](std::int64_t& stored, std::optional<std::int64_t> given, const std::string& name) {
    require(given.value_or(stored) == stored, "with --" + name + " " + std::to_string(stored), name);
    stored = given.value_or(stored);
  };
  take(recipe.size.steps, flags.steps, "steps");
  take(recipe.size.batch, flags.batch, "batch");
  return recipe;
}

}  // namespace lm
