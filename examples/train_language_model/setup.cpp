#include "setup.h"

#include <filesystem>

namespace lm {
namespace {

constexpr const char* kOtherCheckpoint =
    "does not find the checkpoint that rank 0 does. Keep it on a file system that all machines share";

br::Device device_for(const Flags& flags, const br::Communicator& ranks) {
  const br::Device named = br::Device::parse(flags.device);
  const bool is_any_gpu = named.is_cuda() && (flags.device == "auto" || flags.device == "cuda");
  return is_any_gpu ? ranks.device() : named;
}

Setup local_setup(const Flags& flags, const br::Communicator& ranks) {
  std::optional<br::FileLock> lock;
  if (ranks.rank() == 0) {
    check_outputs(flags);
    if (flags.checkpoint) lock.emplace(*flags.checkpoint);
  }
  const br::Device device = device_for(flags, ranks);
  std::string text = flags.text ? read_text(*flags.text) : own_text();
  const bool resumes = flags.checkpoint && std::filesystem::exists(*flags.checkpoint);
  const Recipe recipe =
      resumes ? resumed_recipe(*flags.checkpoint, flags, text) : new_recipe(flags, text, device);
  split_text(text, recipe.size.length);
  if (recipe.size.batch < ranks.size()) {
    throw std::runtime_error("each rank needs a sequence, but there are " + std::to_string(ranks.size()) +
                             " ranks and the batch has " + std::to_string(recipe.size.batch) +
                             ". Raise --batch, or start fewer ranks");
  }
  return {device, std::move(text), resumes, recipe, std::move(lock)};
}

void require_same(const br::Communicator& ranks, std::string_view value, const std::string& complaint) {
  if (const std::optional<int> rank = first_to_differ(ranks, hash_of(value))) {
    throw SharedError("rank " + std::to_string(*rank) + " " + complaint);
  }
}

}  // namespace

// Each machine reads its own files, and ranks that differ would otherwise go unnoticed.
Setup set_up(const Flags& flags, const br::Communicator& ranks) {
  Setup setup = on_all_or_none(ranks, [&] { return local_setup(flags, ranks); });
  require_same(ranks, setup.text, "has another text than rank 0");
  require_same(ranks, setup.resumes ? "resumes" : "starts", kOtherCheckpoint);
  // First, since it decides which keys follow.
  require_same(ranks, name_of(setup.recipe.size.mixer), "has another 'mixer' than rank 0");
  for (const auto& [key, value] : metadata_for(setup.recipe)) {
    require_same(ranks, value, "has another '" + key + "' than rank 0");
  }
  return setup;
}

void require_same_losses(const std::vector<double>& losses, const br::Communicator& ranks) {
  require_same(ranks, {reinterpret_cast<const char*>(losses.data()), losses.size() * sizeof(double)},
               kOtherCheckpoint);
}

}  // namespace lm
