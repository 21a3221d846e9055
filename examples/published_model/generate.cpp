// Continues a text with a published model. The continuation alone goes to stdout.
// To read it as a tutorial, take model.cpp first and decoder.cpp next.
#include <algorithm>
#include <chrono>
#include <iomanip>

#include "budget.h"
#include "program.h"

namespace published {
namespace {

using Clock = std::chrono::steady_clock;

constexpr const char* kMemoryAdvice =
    "Try a 16-bit --dtype, fewer --tokens, a shorter prompt or a smaller model";

void report_speed(const char* what, std::int64_t tokens, Clock::duration time) {
  const double seconds = std::chrono::duration<double>(time).count();
  std::cerr << what << ": " << tokens << " tokens in " << std::fixed << std::setprecision(2) << seconds
            << " s, " << std::setprecision(1) << static_cast<double>(tokens) / seconds << " tokens/s\n";
}

void generate(const GenerateFlags& flags) {
  const br::Device device = br::Device::parse(flags.device);
  const Config config = read_config(flags.model, Purpose::generation);
  const Tokenizer tokenizer(flags.model + "/tokenizer.json");
  const std::vector<std::int32_t> prompt = encode_prompt(
      tokenizer, config, flags.prompt_file.empty() ? flags.prompt : read_utf8(flags.prompt_file));
  // The last token is never fed back, so it needs no place in the cache.
  const std::int64_t limit = std::min<std::int64_t>(flags.tokens, config.max_length - std::ssize(prompt) + 1);
  const std::int64_t capacity = std::ssize(prompt) + limit - 1;

  const WeightFiles weights(flags.model);
  const br::DType dtype = flags.dtype.value_or(weights.dtype());
  if (device.is_cpu()) {
    require_memory(bytes_to_generate(config, weights.count(), dtype, std::ssize(prompt), capacity),
                   kMemoryAdvice);
  }
  const Model model = weights.load(config, dtype, device);
  Decoder decoder(model, capacity, flags.sampling);
  br::manual_seed(flags.seed);

  const Clock::time_point start = Clock::now();
  std::int32_t token = decoder.feed(prompt);
  const Clock::time_point first = Clock::now();
  StreamDecoder text(tokenizer);
  std::int64_t steps = 0;
  const auto is_end = [&] { return std::ranges::count(config.eos_tokens, token) > 0; };
  for (; !is_end(); ++steps) {
    print(text.next(token));
    if (steps + 1 == limit) break;
    token = decoder.feed({&token, 1});
  }
  print(text.finish());

  std::cerr << '\n';
  report_speed("prompt", std::ssize(prompt), first - start);
  if (steps > 0) report_speed("decoding", steps, Clock::now() - first);
  if (!is_end() && limit < flags.tokens) {
    std::cerr << "stopped at the model's length of " << config.max_length << " tokens\n";
  }
}

}  // namespace
}  // namespace published

int main(int argc, char** argv) {
  return published::run_program("generate", published::kMemoryAdvice, [&] {
    if (const auto flags = published::parse_generate_flags(argc, argv)) published::generate(*flags);
  });
}
