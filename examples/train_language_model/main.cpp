// Trains a mixture-of-experts language model on any text, and samples from it.
// To read it as a tutorial, take model.cpp first and trainer.cpp next.
#include <unistd.h>

#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <sstream>

#include "checkpointer.h"
#include "loss_files.h"
#include "output_file.h"
#include "progress.h"
#include "setup.h"
#include "stop_signals.h"

namespace {

namespace br = backreel;

// Open MPI gives each rank a terminal, wherever its own output goes.
bool writes_to_terminal() {
  return isatty(STDOUT_FILENO) != 0 && std::getenv("OMPI_COMM_WORLD_RANK") == nullptr;
}

void run_steps(lm::Trainer& trainer, const lm::Size& size, std::optional<lm::Checkpointer>& checkpointer,
               std::vector<double>& losses, const br::Communicator& ranks) {
  lm::Progress progress(std::cout, writes_to_terminal(), size.steps, size.batch * size.length,
                        std::ssize(losses));
  const bool saves = ranks.rank() == 0;
  while (std::ssize(losses) < size.steps && !lm::StopSignals::requested(ranks)) {
    progress.add_step(losses.emplace_back(trainer.step()));
    if (checkpointer && saves) checkpointer->save_if_due(losses, std::cerr);
  }
  if (checkpointer && saves) checkpointer->save(losses);
}

void report(const br::Profile& profile, const std::string& trace_path) {
  std::cout << profile;
  std::ostringstream trace;
  profile.write_trace(trace);
  lm::write_file(trace_path, trace.view());
}

void describe(const lm::Setup& setup, const lm::Model& model, const br::Communicator& ranks) {
  const lm::Mixer mixer = setup.recipe.size.mixer;
  std::int64_t weights = 0;
  for (const br::Tensor& parameter : model.parameters()) weights += parameter.numel();
  std::cout << br::printable(setup.recipe.size_name) << " model"
            << (mixer == lm::Mixer::shift ? "" : " with " + lm::name_of(mixer)) << ", " << weights
            << " weights in " << setup.recipe.dtype << " on " << model.device() << ", " << setup.text.size()
            << " bytes of text\n";
  if (ranks.size() == 1) return;
  std::cout << ranks.size() << " ranks split a batch of " << setup.recipe.size.batch << '\n';
}

void print_sample(const lm::Model& model, const std::string& prompt, const lm::Flags& flags) {
  std::cout << lm::printable_lines(prompt + model.sample(prompt, flags.sample_bytes)) << '\n';
}

void train(const lm::Flags& flags, const br::Communicator& ranks) {
  lm::Setup setup = lm::set_up(flags, ranks);
  const lm::Recipe& recipe = setup.recipe;
  const lm::SplitText split = lm::split_text(setup.text, recipe.size.length);

  br::manual_seed(recipe.seed);
  const lm::Model model(recipe.size, recipe.dtype, setup.device);
  lm::Trainer trainer(model, recipe.size, split, flags.method, ranks);
  std::optional<lm::Checkpointer> checkpointer;
  if (flags.checkpoint) {
    checkpointer.emplace(*flags.checkpoint, recipe, trainer.state(), std::chrono::seconds(flags.save_every));
  }
  const std::vector<double> earlier_losses = lm::on_all_or_none(
      ranks, [&] { return checkpointer && setup.resumes ? checkpointer->load() : std::vector<double>{}; });
  lm::require_same_losses(earlier_losses, ranks);
  describe(setup, model, ranks);
  if (setup.resumes) std::cout << "resuming after step " << earlier_losses.size() << '\n';

  std::optional<lm::StopSignals> signals;
  if (checkpointer) signals.emplace();
  std::optional<br::Profiler> profiler;
  if (flags.profile) profiler.emplace();
  lm::train_and_write_losses(flags, [&](std::vector<double>& losses) {
    losses = earlier_losses;
    run_steps(trainer, recipe.size, checkpointer, losses, ranks);
  });
  if (profiler && flags.profile) report(profiler->stop(), *flags.profile);
  setup.lock.reset();  // An end by a signal would leave its file behind.
  // The launcher kills all ranks when one ends, so none may end while the first is writing.
  ranks.barrier();
  signals.reset();
  if (lm::StopSignals::requested(ranks)) {
    std::cout << "stopped after step " << trainer.state().step << "; the same command resumes\n"
              << std::flush;
    ranks.barrier();
    lm::StopSignals::end_program();
  }

  const double loss = trainer.held_out_loss();
  if (ranks.rank() != 0) return;
  std::cout << "held-out loss " << std::fixed << std::setprecision(3) << loss << "\nsample:\n" << std::flush;
  constexpr int kPromptBytes = 16;
  print_sample(model, std::string(split.held_out.substr(0, kPromptBytes)), flags);
}

void generate(const std::string& checkpoint, const std::string& prompt, const lm::Flags& flags) {
  const br::Device device = br::Device::parse(flags.device);
  const lm::Recipe recipe = lm::stored_recipe(checkpoint);
  const lm::Model model(recipe.size, recipe.dtype, device);
  br::load_parameters(checkpoint, model.named_parameters());
  br::manual_seed(flags.seed.value_or(0));
  print_sample(model, prompt, flags);
}

// The first rank alone prints and writes.
void run(int argc, char** argv, const br::Communicator& ranks) {
  const bool is_first = ranks.rank() == 0;
  if (!is_first) std::cout.setstate(std::ios::failbit);
  std::optional<lm::Flags> flags =
      lm::on_all_or_none(ranks, [&] { return lm::parse_flags(argc, argv, std::cout); });
  if (!flags) return;
  if (!is_first) flags->profile = flags->loss_csv = flags->loss_svg = std::nullopt;
  if (!flags->prompt || !flags->checkpoint) return train(*flags, ranks);
  if (is_first) generate(*flags->checkpoint, *flags->prompt, *flags);
}

// In one write, so that the lines of several ranks do not mix.
void print_error(const std::exception& error, int rank) {
  const std::string who = rank == 0 ? "" : "rank " + std::to_string(rank) + ": ";
  std::cerr << "train_language_model: " + who + br::printable(error.what()) + '\n';
}

}  // namespace

int main(int argc, char** argv) {
  int rank = 0;
  try {
    const br::Communicator ranks = br::Communicator::world();
    rank = ranks.rank();
    try {
      run(argc, argv, ranks);
      return 0;
    } catch (const lm::SharedError& error) {
      if (rank == error.reporter()) print_error(error, rank);
      ranks.barrier();
    }
  } catch (const std::exception& error) {
    print_error(error, rank);
  }
  return 1;
}
