#pragma once

#include <string>
#include <string_view>

namespace lm {

// Throws, with the reason, unless the file could be written. It neither makes nor changes one.
void require_writable(const std::string& path);

// The same for its folder, which a checkpoint needs, as it is written beside the old one.
void require_writable_folder(const std::string& path);

// Whether two paths lead to one file, by whatever links. The file need not exist yet.
bool is_same_file(const std::string& first, const std::string& second);

// Replaces the file's contents. Throws, with the reason, unless all of them were written.
void write_file(const std::string& path, std::string_view contents);

}  // namespace lm
