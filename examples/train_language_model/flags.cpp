#include "flags.h"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <map>
#include <ostream>

#include "output_file.h"
#include "whole_number.h"

namespace lm {
namespace {

// Bound directly, CLI11 would take an empty string for none.
CLI::Option* add_string(CLI::App& app, const std::string& flag, std::optional<std::string>& value,
                        const std::string& help) {
  return app.add_option_function<std::string>(
      flag, [&value](const std::string& given) { value = given; }, help);
}

void add_file(CLI::App& app, const std::string& flag, std::optional<std::string>& path,
              const std::string& help) {
  add_string(app, flag, path, help)->type_name("FILE");
}

void add_flags(CLI::App& app, Flags& flags) {
  add_file(app, "--text", flags.text, "What to learn from (default: backreel's own docs and sources)");
  app.add_option("--size", flags.size, "The model (default: tiny)")->check(CLI::IsMember(named_sizes()));
  app.add_option("--mixer", flags.mixer, "How a token sees those before it (default: shift)")
      ->check(CLI::IsMember(named_mixers()));
  app.add_option("--steps", flags.steps,
                 "Training steps (default: 600 for tiny, 1500 for small, 100 for large)")
      ->transform(whole_number_from<std::int64_t>(1));
  app.add_option("--batch", flags.batch,
                 "Sequences a step, which the ranks split (default: 32 for small, else 16)")
      ->transform(whole_number_from<std::int32_t>(1));
  app.add_option("--device", flags.device, "cpu, cuda, cuda:N or auto (default: auto)");
  app.add_option("--seed", flags.seed, "Fixes the weights, the batches and the sample (default: 0)")
      ->transform(whole_number_from<std::uint64_t>(0));
  app.add_flag_callback(
      "--no-capture", [&flags] { flags.method.capture = false; },
      "On a GPU, runs each step op by op, not as one graph");
  app.add_flag_callback(
      "--recompute", [&flags] { flags.method.recompute = true; },
      "Runs each layer again in backward, to save memory");
  add_file(app, "--profile", flags.profile,
           "Prints a table by op and writes a trace for Perfetto; implies --no-capture");
  add_file(app, "--loss-csv", flags.loss_csv, "Writes each step's loss as a table");
  add_file(app, "--loss-svg", flags.loss_svg, "Draws each step's loss as a chart");
}

void add_checkpoint_flags(CLI::App& app, Flags& flags) {
  add_file(app, "--checkpoint", flags.checkpoint,
           "Resumes from it if it exists; saves to it now and then, on Ctrl-C or SIGTERM, and at the end");
  app.add_option("--save-every", flags.save_every, "Seconds between saves (default: 60)")
      ->transform(whole_number_from<std::int64_t>(0))
      ->needs("--checkpoint");
  app.add_option("--change", flags.changes, "Lets a resumed run differ in these, such as steps,batch")
      ->delimiter(',')
      ->check(CLI::IsMember({"steps", "batch", "text"}))
      ->needs("--checkpoint");
  add_string(app, "--prompt", flags.prompt,
             "Trains nothing, and continues this text with the checkpoint's model")
      ->needs("--checkpoint")
      ->excludes("--profile", "--loss-csv", "--loss-svg");
  app.add_option("--sample-bytes", flags.sample_bytes, "How much to generate (default: 400)")
      ->transform(whole_number_from(0));
}

}  // namespace

void check_outputs(const Flags& flags) {
  std::map<std::string, std::string> flag_of_path;
  if (flags.text) flag_of_path[*flags.text] = "--text";
  const auto check = [&flag_of_path](const std::string& flag, const std::string& path) {
    const auto clash = std::ranges::find_if(
        flag_of_path, [&](const auto& other) { return is_same_file(other.first, path); });
    if (clash != flag_of_path.end()) {
      throw std::invalid_argument(flag + " and " + clash->second + " name the same file, '" + path + "'");
    }
    require_writable(path);
    flag_of_path[path] = flag;
  };
  if (flags.checkpoint) {
    check("--checkpoint", *flags.checkpoint);
    require_writable_folder(*flags.checkpoint);
  }
  if (flags.profile) check("--profile", *flags.profile);
  if (flags.loss_csv) check("--loss-csv", *flags.loss_csv);
  if (flags.loss_svg) check("--loss-svg", *flags.loss_svg);
}

std::optional<Flags> parse_flags(int argc, const char* const* argv, std::ostream& out) {
  Flags flags;
  CLI::App app("Trains a mixture-of-experts language model on the bytes of a text.", "train_language_model");
  add_flags(app, flags);
  add_checkpoint_flags(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    out << app.help();
    return std::nullopt;
  }
  if (flags.profile) flags.method.capture = false;
  if (flags.prompt == "") throw std::invalid_argument("--prompt must hold one byte at least");
  return flags;
}

}  // namespace lm
