#include "loss_files.h"

#include <stdexcept>

#include "loss_curve.h"
#include "output_file.h"

namespace lm {

void train_and_write_losses(const Flags& flags,
                            const std::function<void(std::vector<double>& losses)>& train) {
  std::string problems;
  bool is_shared = false;
  const auto attempt = [&](const auto& task) {
    try {
      task();
    } catch (const std::exception& error) {
      problems += (problems.empty() ? "" : "; ") + std::string(error.what());
      if (dynamic_cast<const SharedError*>(&error) != nullptr) is_shared = true;
    }
  };
  std::vector<double> losses;
  attempt([&] { train(losses); });
  // A run that fails at once has nothing to put in place of an earlier curve.
  if (!losses.empty()) {
    if (flags.loss_csv) attempt([&] { write_file(*flags.loss_csv, loss_csv(losses)); });
    if (flags.loss_svg) attempt([&] { write_file(*flags.loss_svg, loss_svg(losses)); });
  }
  if (is_shared) throw SharedError(problems);
  if (!problems.empty()) throw std::runtime_error(problems);
}

}  // namespace lm
