// Trains a mixture-of-experts language model on any text, and samples from it.
// To read it as a tutorial, take model.cpp first and trainer.cpp next.
#include <unistd.h>

#include <iomanip>
#include <iostream>
#include <sstream>

#include "loss_record.h"
#include "output_file.h"
#include "progress.h"
#include "run_file.h"
#include "stop_signals.h"

namespace {

namespace br = backreel;

void learn(lm::Trainer& trainer, const lm::Size& size, std::optional<lm::RunFile>& file,
           std::vector<double>& losses) {
  lm::Progress progress(std::cout, isatty(STDOUT_FILENO) != 0, size.steps, size.batch * size.length,
                        std::ssize(losses));
  while (std::ssize(losses) < size.steps && !lm::StopSignals::have_come()) {
    progress.add_step(losses.emplace_back(trainer.step()));
    if (file) file->save_if_due(losses, std::cerr);
  }
  if (file) file->save(losses);
}

void report(const br::Profile& profile, const std::string& trace_path) {
  std::cout << profile;
  std::ostringstream trace;
  profile.write_trace(trace);
  lm::write_file(trace_path, trace.view());
}

void describe(const lm::Recipe& recipe, const lm::Model& model, std::string_view text) {
  std::int64_t weights = 0;
  for (const br::Tensor& parameter : model.parameters()) weights += parameter.numel();
  std::cout << br::printable(recipe.size_name) << " model, " << weights << " weights in " << recipe.dtype
            << " on " << model.device() << ", " << text.size() << " bytes of text\n";
}

void print_sample(const lm::Model& model, const std::string& prompt, const lm::Flags& flags) {
  std::cout << lm::printable_lines(prompt + model.sample(prompt, flags.sample_bytes)) << '\n';
}

void train(const lm::Flags& flags, br::Device device) {
  const std::string text = flags.text ? lm::read_text(*flags.text) : lm::own_text();
  const bool resumes = flags.checkpoint && std::filesystem::exists(*flags.checkpoint);
  const lm::Recipe recipe =
      resumes ? lm::resumed_recipe(*flags.checkpoint, flags, text) : lm::new_recipe(flags, text, device);
  const lm::SplitText split = lm::split_text(text, recipe.size.length);

  br::manual_seed(recipe.seed);
  const lm::Model model(recipe.size, recipe.dtype, device);
  lm::Trainer trainer(model, recipe.size, split, flags.method);
  std::optional<lm::RunFile> file;
  if (flags.checkpoint) {
    file.emplace(*flags.checkpoint, recipe, trainer.state(), std::chrono::seconds(flags.save_every));
  }
  const std::vector<double> earlier_losses = file && resumes ? file->load() : std::vector<double>{};
  describe(recipe, model, text);
  if (resumes) std::cout << "resuming after step " << earlier_losses.size() << '\n';

  std::optional<lm::StopSignals> signals;
  if (file) signals.emplace();
  std::optional<br::Profiler> profiler;
  if (flags.profile) profiler.emplace();
  lm::record_losses(flags, [&](std::vector<double>& losses) {
    losses = earlier_losses;
    learn(trainer, recipe.size, file, losses);
  });
  if (profiler && flags.profile) report(profiler->stop(), *flags.profile);
  signals.reset();
  if (lm::StopSignals::have_come()) {
    std::cout << "stopped after step " << trainer.state().step << "; the same command resumes\n"
              << std::flush;
    lm::StopSignals::end_program();
  }

  const double loss = trainer.held_out_loss();
  std::cout << "held-out loss " << std::fixed << std::setprecision(3) << loss << "\nsample:\n" << std::flush;
  constexpr int kPromptBytes = 16;
  print_sample(model, std::string(split.held_out.substr(0, kPromptBytes)), flags);
}

void generate(const std::string& checkpoint, const std::string& prompt, const lm::Flags& flags,
              br::Device device) {
  const lm::Recipe recipe = lm::stored_recipe(checkpoint);
  const lm::Model model(recipe.size, recipe.dtype, device);
  br::load_parameters(checkpoint, model.named_parameters());
  br::manual_seed(flags.seed.value_or(0));
  print_sample(model, prompt, flags);
}

void run(const lm::Flags& flags) {
  const br::Device device = br::Device::parse(flags.device);
  if (flags.prompt && flags.checkpoint) return generate(*flags.checkpoint, *flags.prompt, flags, device);
  train(flags, device);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (const std::optional<lm::Flags> flags = lm::parse_flags(argc, argv, std::cout)) run(*flags);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "train_language_model: " << br::printable(error.what()) << '\n';
    return 1;
  }
}
