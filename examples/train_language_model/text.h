#pragma once

#include <backreel/backreel.h>

#include <string>
#include <string_view>
#include <vector>

namespace lm {

// The project's docs and sources, gathered when this program was built.
std::string own_text();

// Any bytes will do. Throws, with the reason, if the file cannot be read, is empty, or is too long.
std::string read_text(const std::string& path);

// Line by line, with control characters and whatever is not UTF-8 as \xNN.
std::string printable_lines(std::string_view bytes);

// FNV-1a, since std::hash may differ between builds.
std::uint64_t hash_of(std::string_view bytes);

struct SplitText {
  std::string_view training, held_out;
};

// The first 90% and the last 10%. Throws unless each holds a window of `length` bytes and the byte after it.
SplitText split_text(std::string_view text, std::int64_t length);

// The `length` bytes from each start, as i32 [starts, length] on the CPU.
backreel::Tensor windows_of(std::string_view text, const std::vector<std::int64_t>& starts,
                            std::int64_t length);

}  // namespace lm
