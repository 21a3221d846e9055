#include <regex>

#include "examples/train_language_model/progress.h"
#include "examples/train_language_model/text.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

CPU_TEST("trainer: control and invalid bytes are escaped") {
  using namespace std::string_view_literals;
  const auto escaped = [](std::string_view bytes) { return lm::printable_lines(bytes); };
  CHECK(escaped("café € 🙂\n") == "café € 🙂\n");
  CHECK(escaped("\x1b[2J\0\r\x7f"sv) == R"(\x1b[2J\x00\x0d\x7f)");
  CHECK(escaped("\xc2\x9b") == R"(\xc2\x9b)");                  // A control character of two bytes.
  CHECK(escaped("\xc0\xaf") == R"(\xc0\xaf)");                  // Overlong.
  CHECK(escaped("\xed\xa0\x80") == R"(\xed\xa0\x80)");          // A surrogate.
  CHECK(escaped("\xf4\x90\x80\x80") == R"(\xf4\x90\x80\x80)");  // Past the last code point.
  CHECK(escaped("\xff!\xe2\x82") == R"(\xff!\xe2\x82)");
  CHECK(printable("\n") == R"(\x0a)");
}

CPU_TEST("trainer: the last tenth of the text is held out") {
  const std::string text = std::string(45, 'a') + "bcde\xff";
  const lm::SplitText split = lm::split_text(text, 4);
  CHECK(split.training == std::string(45, 'a'));
  expect_values(lm::windows_of(split.held_out, {0, 3}, 2), {'b', 'c', 'e', 255});
  CHECK_THROWS_WITH(lm::split_text(text, 5),
                    "the text is too short: this size needs 60 bytes, but it has 50");
}

CPU_TEST("trainer: progress is plain lines unless on a terminal") {
  const auto shown = [](bool on_terminal) {
    std::ostringstream out;
    {
      lm::Progress progress(out, on_terminal, 2, 1000);
      progress.add_step(2.5);
      progress.add_step(1.25);
    }
    return std::regex_replace(out.str(), std::regex(R"(\d+ tokens/s  \d+:\d\d left)"), "PACE");
  };
  CHECK(shown(false) == "step 1/2  loss 2.500  PACE\nstep 2/2  loss 1.250  PACE\n");
  CHECK(shown(true) == "\r\x1b[Kstep 1/2  loss 2.500  PACE\r\x1b[Kstep 2/2  loss 1.250  PACE\n");
}

}  // namespace
}  // namespace backreel::testing
