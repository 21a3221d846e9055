// Fine-tunes a published model on a text, and saves it as transformers would.
// To read it as a tutorial, take model.cpp first and trainer.cpp next.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iomanip>

#include "budget.h"
#include "examples/train_language_model/progress.h"
#include "examples/train_language_model/stop_signals.h"
#include "output_folder.h"
#include "program.h"
#include "trainer.h"

namespace published {
namespace {

using Clock = std::chrono::steady_clock;

constexpr const char* kMemoryAdvice =
    "Try --lora 8, --recompute, a smaller --batch or --length, or --dtype bf16";

bool is_asked_to_stop() { return lm::StopSignals::requested(br::Communicator::self()); }

double finite(double loss, std::int64_t step) {
  if (std::isfinite(loss)) return loss;
  throw std::runtime_error(
      "the loss is not finite at step " + std::to_string(step) +
      (step > 1 ? ": training has diverged. Try a lower --lr" : ". Check the model's weights"));
}

// Whatever can be refused is refused on construction, before any training.
class Run {
 public:
  explicit Run(const FinetuneFlags& flags) : flags_(flags) {}

  void finish() {
    if (out_.has_model()) {
      out_.add_small_files();
      std::cout << "this run has already finished\n";
    } else {
      out_.require_room(bytes_of_checkpoint(config_, weights_.count(), recipe_),
                        sizeof(float) * weights_.count());
      if (!train()) return;
      save_model();
    }
    out_.remove_checkpoint();
    std::cout << "the model is in '" << br::printable(flags_.out) << "'\n";
  }

 private:
  // Activation checkpointing changes no result, so it is turned on wherever it makes a run fit.
  bool must_recompute() const {
    const auto bytes = [this](bool recompute) {
      return bytes_to_finetune(config_, weights_.count(), recipe_, device_, recompute);
    };
    const bool recompute = flags_.recompute || !fits_in_memory(bytes(false));
    require_memory(bytes(recompute), recipe_.lora_rank == 0
                                         ? "Try --lora 8, or a smaller --batch or --length"
                                         : "Try a smaller --batch, --length or --lora, or a smaller model");
    return recompute;
  }

  // False if a signal stopped it. Either way the checkpoint has the last step.
  bool train() {
    br::manual_seed(recipe_.seed);
    const Model model = weights_.load(config_, recipe_.dtype, device_, recipe_.lora_rank);
    Trainer trainer(model, {.steps = recipe_.steps, .lr = recipe_.lr, .recompute = recompute_});
    br::TrainingState& state = trainer.state();
    describe(model);
    if (out_.has_checkpoint()) {
      br::load_checkpoint(out_.checkpoint(), state);
      saved_step_ = state.step;
      std::cout << "resuming after step " << state.step << '\n';
    }

    const lm::StopSignals signals;
    last_save_ = Clock::now();
    report_held_out(model, state.step);
    const std::int64_t stretch = std::max<std::int64_t>((recipe_.steps + 4) / 5, 5);
    while (state.step < recipe_.steps && !is_asked_to_stop()) {
      train_until(std::min(((state.step / stretch) + 1) * stretch, recipe_.steps), trainer);
      if (!is_asked_to_stop()) report_held_out(model, state.step);
    }
    save(state);
    if (!is_asked_to_stop()) return true;
    std::cout << "stopped after step " << state.step << "; the same command resumes\n";
    return false;
  }

  void train_until(std::int64_t end, Trainer& trainer) {
    br::TrainingState& state = trainer.state();
    lm::Progress progress(std::cout, isatty(STDOUT_FILENO) != 0, recipe_.steps,
                          recipe_.batch * recipe_.length, state.step);
    while (state.step < end && !is_asked_to_stop()) {
      const double loss = trainer.step_and_wait(corpus_.draw_windows(recipe_.batch));
      progress.add_step(finite(loss, state.step));
      if (Clock::now() - last_save_ < std::chrono::seconds(flags_.save_every)) continue;
      try {
        save(state);
      } catch (const br::Error& error) {  // The run is worth more than the save, and a later one may work.
        std::cerr << "going on without a save: " << error.what() << '\n';
      }
      last_save_ = Clock::now();
    }
  }

  void save(br::TrainingState& state) {
    if (state.step > saved_step_) out_.save_checkpoint(state);
    saved_step_ = state.step;
  }

  // In f32, since 16 bits would round most of a fine-tuning away. By now training's memory is free.
  void save_model() const {
    br::empty_cache(device_);
    Model model = weights_.load(config_, br::f32, br::Device::cpu(), recipe_.lora_rank);
    load_trained(out_.checkpoint(), model);
    model.merge_adapters();
    out_.save_model(model.weights());
  }

  void describe(const Model& model) const {
    std::int64_t trained = 0;
    for (const auto& [name, parameter] : model.parameters()) trained += parameter.numel();
    std::cout << "training " << trained << " weights in " << recipe_.dtype << " on " << device_
              << (recompute_ ? ", recomputing activations\n" : "\n") << recipe_.steps << " steps of "
              << recipe_.batch << " x " << recipe_.length << " tokens, from a text of "
              << corpus_.training.numel() << " with " << corpus_.held_out.numel() << " more held out\n"
              << std::flush;
  }

  void report_held_out(const Model& model, std::int64_t step) const {
    const double loss = finite(mean_loss(model, corpus_.held_out, recipe_.length), step);
    std::cout << "held-out loss " << std::fixed << std::setprecision(3) << loss << " after step " << step
              << '\n'
              << std::flush;
  }

  const FinetuneFlags& flags_;
  br::Device device_ = br::Device::parse(flags_.device);
  Config config_ = read_config(flags_.model, Purpose::training);
  WeightFiles weights_{flags_.model};
  Corpus corpus_ =
      read_corpus(Tokenizer(flags_.model + "/tokenizer.json"), config_, flags_.text, flags_.length);
  Recipe recipe_ = recipe_for(flags_, corpus_, device_);
  bool recompute_ = must_recompute();
  OutputFolder out_{flags_.out, flags_.model, fingerprint_of(recipe_, corpus_, weights_)};
  std::int64_t saved_step_ = 0;
  Clock::time_point last_save_;
};

}  // namespace
}  // namespace published

int main(int argc, char** argv) {
  return published::run_program("finetune", published::kMemoryAdvice, [&] {
    if (const auto flags = published::parse_finetune_flags(argc, argv)) published::Run(*flags).finish();
    std::cout.flush();
    if (published::is_asked_to_stop()) lm::StopSignals::end_program();
  });
}
