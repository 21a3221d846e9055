#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "trainer.h"

namespace lm {

struct Flags {
  std::optional<std::string> text;
  // Where these five are not given, a resumed run keeps its own.
  std::optional<std::string> size, mixer;
  std::optional<std::int64_t> steps;
  std::optional<std::int32_t> batch;
  std::optional<std::uint64_t> seed;
  std::string device = "auto";
  Method method;
  std::optional<std::string> checkpoint, prompt;
  // Which of "steps", "batch" and "text" may differ from the checkpoint's.
  std::vector<std::string> changes;
  std::int64_t save_every = 60;  // Seconds.
  int sample_bytes = 400;
  // The files to write.
  std::optional<std::string> profile, loss_csv, loss_svg;
};

// Nothing if only help was asked for, which goes to `out`. Throws, with the reason, on a bad flag.
std::optional<Flags> parse_flags(int argc, const char* const* argv, std::ostream& out);

// Throws for a file that could not be written when training is over. It changes no file.
void check_outputs(const Flags& flags);

}  // namespace lm
