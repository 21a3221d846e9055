// Trains a mixture-of-experts language model on any text, and samples from it.
// To read it as a tutorial, take model.cpp first and trainer.cpp next.
#include <unistd.h>

#include <iomanip>
#include <iostream>
#include <sstream>

#include "escape.h"
#include "flags.h"
#include "loss_record.h"
#include "output_file.h"
#include "progress.h"
#include "trainer.h"

namespace {

namespace br = backreel;

void learn(lm::Trainer& trainer, const lm::Size& size, std::vector<double>& losses) {
  lm::Progress progress(std::cout, isatty(STDOUT_FILENO) != 0, size.steps, size.batch * size.length);
  while (std::ssize(losses) < size.steps) progress.add_step(losses.emplace_back(trainer.step()));
}

void report(const br::Profile& profile, const std::string& trace_path) {
  std::cout << profile;
  std::ostringstream trace;
  profile.write_trace(trace);
  lm::write_file(trace_path, trace.view());
}

void run(const lm::Flags& flags) {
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

  lm::Trainer trainer(model, size, split, flags.method);
  std::optional<br::Profiler> profiler;
  if (flags.profile) profiler.emplace();
  lm::record_losses(flags, [&](std::vector<double>& losses) { learn(trainer, size, losses); });
  if (profiler && flags.profile) report(profiler->stop(), *flags.profile);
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
    if (const std::optional<lm::Flags> flags = lm::parse_flags(argc, argv, std::cout)) run(*flags);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "train_language_model: " << lm::escape(error.what(), lm::Newlines::escape) << '\n';
    return 1;
  }
}
