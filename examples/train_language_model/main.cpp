// Trains a mixture-of-experts language model on any text, and samples from it.
// To read it as a tutorial, take model.cpp first and trainer.cpp next.
#include <CLI/CLI.hpp>
#include <unistd.h>

#include <charconv>
#include <iomanip>
#include <iostream>
#include <limits>
#include <optional>

#include "escape.h"
#include "progress.h"
#include "trainer.h"

namespace {

namespace br = backreel;

struct Flags {
  std::optional<std::string> text;
  std::string size = "tiny";
  std::optional<std::int64_t> steps;
  std::string device = "auto";
  std::uint64_t seed = 0;
};

// CLI11 alone would read 010 as octal, and clip a number that overflows.
template <class Integer>
CLI::Validator whole_number_from(Integer least) {
  const auto normalise = [least](std::string& text) -> std::string {
    Integer value = 0;
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, value);
    if (error != std::errc{} || stop != end || value < least) {
      return "must be a whole number from " + std::to_string(least) + " to " +
             std::to_string(std::numeric_limits<Integer>::max()) + ", but is '" + text + "'";
    }
    text = std::to_string(value);
    return "";
  };
  return {normalise, ""};
}

// Nothing if only help was asked for.
std::optional<Flags> parse_flags(int argc, char** argv) {
  Flags flags;
  CLI::App app("Trains a mixture-of-experts language model on the bytes of a text.", "train_language_model");
  app.add_option_function<std::string>(
         "--text", [&](const std::string& path) { flags.text = path; },
         "What to learn from (default: backreel's own docs and sources)")
      ->type_name("FILE");
  app.add_option("--size", flags.size, "The model (default: tiny)")->check(CLI::IsMember(lm::named_sizes()));
  app.add_option("--steps", flags.steps,
                 "Training steps (default: 600 for tiny, 1500 for small, 100 for large)")
      ->transform(whole_number_from<std::int64_t>(1));
  app.add_option("--device", flags.device, "cpu, cuda, cuda:N or auto (default: auto)");
  app.add_option("--seed", flags.seed, "Fixes the weights, the batches and the sample (default: 0)")
      ->transform(whole_number_from<std::uint64_t>(0));
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return std::nullopt;
  }
  return flags;
}

void learn(lm::Trainer& trainer, const lm::Size& size) {
  lm::Progress progress(std::cout, isatty(STDOUT_FILENO) != 0, size.steps, size.batch * size.length);
  for (std::int64_t step = 0; step < size.steps; ++step) progress.add_step(trainer.step());
}

void run(const Flags& flags) {
  lm::Size size = lm::named_sizes().at(flags.size);
  size.steps = flags.steps.value_or(size.steps);
  const br::Device device = br::Device::parse(flags.device);
  const br::DType dtype = device.is_cuda() ? br::bf16 : br::f32;
  const std::string text = flags.text ? lm::read_text(*flags.text) : lm::own_text();
  const lm::SplitText split = lm::split_text(text, size.length);

  br::manual_seed(flags.seed);
  const lm::Model model(size, dtype, device);
  std::int64_t weights = 0;
  for (const br::Tensor& parameter : model.parameters()) weights += parameter.numel();
  std::cout << flags.size << " model, " << weights << " weights in " << dtype << " on " << device << ", "
            << text.size() << " bytes of text\n";

  lm::Trainer trainer(model, size, split);
  learn(trainer, size);
  const double loss = trainer.held_out_loss();
  std::cout << "held-out loss " << std::fixed << std::setprecision(3) << loss << '\n' << std::flush;

  constexpr int kPromptBytes = 16;
  constexpr int kSampleBytes = 400;
  const std::string prompt(split.held_out.substr(0, kPromptBytes));
  const std::string sample = prompt + model.sample(prompt, kSampleBytes);
  std::cout << "sample:\n" << lm::escape(sample, lm::Newlines::keep) << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (const std::optional<Flags> flags = parse_flags(argc, argv)) run(*flags);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "train_language_model: " << lm::escape(error.what(), lm::Newlines::escape) << '\n';
    return 1;
  }
}
