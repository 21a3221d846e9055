#include "flags.h"

#include <CLI/CLI.hpp>

#include <charconv>
#include <iostream>
#include <span>

#include "examples/train_language_model/whole_number.h"

namespace published {
namespace {

using lm::whole_number_from;

// CLI11's own range lets NaN through.
CLI::Validator number_that(bool (*holds)(double), const std::string& range) {
  const auto check = [holds, range](const std::string& text) -> std::string {
    double value = 0;
    const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    const bool is_number = error == std::errc{} && stop == text.data() + text.size();
    return is_number && holds(value) ? "" : "must be a number " + range + ", but is '" + text + "'";
  };
  return {check, ""};
}

const CLI::Validator kNamed([](const std::string& path) { return path.empty() ? "must not be empty" : ""; },
                            "");

void add_model_flags(CLI::App& app, ModelFlags& flags) {
  app.add_option("MODEL", flags.model, "A folder with config.json, tokenizer.json and the weights")
      ->required();
  app.add_option("--device", flags.device, "cpu, cuda, cuda:N or auto (default: auto)");
}

void add_common_flags(CLI::App& app, CommonFlags& flags, const std::vector<br::DType>& dtypes,
                      const std::string& dtype_help) {
  add_model_flags(app, flags);
  std::map<std::string, br::DType> named;
  for (const br::DType dtype : dtypes) named.emplace(br::dtype_name(dtype), dtype);
  app.add_option_function<std::string>(
         "--dtype", [&flags, named](const std::string& name) { flags.dtype = named.at(name); }, dtype_help)
      ->check(CLI::IsMember(named));
  app.add_option("--seed", flags.seed, "Fixes the random choices (default: 0)")
      ->transform(whole_number_from<std::uint64_t>(0));
}

bool parse(CLI::App& app, int argc, const char* const* argv) try {
  // CLI11 would take the next argument for the value.
  for (int i = 1; i < argc; ++i) {
    const std::string_view argument = argv[i];
    if (argument == "--prompt") ++i;  // Any text is a prompt.
    if (argument.starts_with("--") && argument.find('=') == argument.size() - 1) {
      throw std::invalid_argument(br::printable(argument) + " has no value");
    }
  }
  app.parse(argc, argv);
  return true;
} catch (const CLI::CallForHelp&) {
  std::cout << app.help();
  return false;
}

}  // namespace

std::optional<GenerateFlags> parse_generate_flags(int argc, const char* const* argv) {
  GenerateFlags flags;
  CLI::App app("Continues a text with a published model.", "generate");
  add_common_flags(app, flags, {br::f16, br::bf16, br::f32, br::f64}, "(default: that of the weights)");
  app.add_option("--prompt", flags.prompt, "The text to continue");
  app.add_option("--prompt-file", flags.prompt_file, "The same, from a file")
      ->type_name("FILE")
      ->check(kNamed)
      ->excludes("--prompt");
  app.add_option("--tokens", flags.tokens, "The most to generate (default: 200)")
      ->transform(whole_number_from(1));
  app.add_option("--temperature", flags.sampling.temperature, "0 is greedy (default: 0, or 1 with --top-p)")
      ->check(number_that([](double value) { return value >= 0 && value <= 1000; }, "from 0 to 1000"));
  app.add_option("--top-p", flags.sampling.top_p,
                 "Draws among the likeliest tokens that have this much probability (default: 1)")
      ->check(number_that([](double value) { return value > 0 && value <= 1; }, "above 0 and at most 1"));
  if (!parse(app, argc, argv)) return std::nullopt;
  if (app.count("--prompt") + app.count("--prompt-file") == 0) {
    throw std::invalid_argument("--prompt or --prompt-file is required");
  }
  if (app.count("--top-p") > 0 && app.count("--temperature") == 0) flags.sampling.temperature = 1;
  return flags;
}

std::optional<FinetuneFlags> parse_finetune_flags(int argc, const char* const* argv) {
  FinetuneFlags flags;
  CLI::App app("Fine-tunes a published model on a text. If it is stopped, the same command resumes.",
               "finetune");
  add_common_flags(app, flags, {br::bf16, br::f32}, "To train in (default: f32 on the CPU, bf16 on a GPU)");
  app.add_option("--text", flags.text, "What to learn from, in UTF-8")
      ->type_name("FILE")
      ->check(kNamed)
      ->required();
  app.add_option("--out", flags.out, "For the checkpoint, and then the new model")
      ->type_name("FOLDER")
      ->check(kNamed)
      ->required();
  app.add_option("--lora", flags.lora_rank,
                 "Trains only adapters of this rank, such as 8, in far less memory")
      ->type_name("RANK")
      ->transform(whole_number_from(0));
  app.add_option("--steps", flags.steps, "(default: three passes over the text, and at most 100)")
      ->transform(whole_number_from(1));
  app.add_option("--batch", flags.batch, "Windows of the text in a step (default: 4)")
      ->transform(whole_number_from(1));
  app.add_option("--length", flags.length, "Tokens in a window (default: 256)")
      ->transform(whole_number_from(1));
  app.add_option("--lr", flags.lr, "The peak learning rate (default: 5e-5, or 5e-4 with --lora)")
      ->check(number_that([](double value) { return value > 0 && value <= 1; }, "above 0 and at most 1"));
  app.add_flag("--recompute", flags.recompute,
               "Runs each layer again in backward, to save memory (default: if the CPU needs it)");
  app.add_option("--save-every", flags.save_every, "Seconds between checkpoints (default: 60)")
      ->transform(whole_number_from(0));
  return parse(app, argc, argv) ? std::optional(flags) : std::nullopt;
}

std::optional<NeighboursFlags> parse_neighbours_flags(int argc, const char* const* argv) {
  NeighboursFlags flags;
  CLI::App app("Lists the tokens whose embeddings lie nearest to each word's, by cosine.", "neighbours");
  add_model_flags(app, flags);
  app.add_option("WORD", flags.words, "One of several tokens stands for their mean")->required();
  app.add_option("-k", flags.k, "How many to list (default: 10)")->transform(whole_number_from(1));
  return parse(app, argc, argv) ? std::optional(flags) : std::nullopt;
}

}  // namespace published
