#pragma once

#include <backreel/error.h>
#include <backreel/files.h>

#include <cstdlib>
#include <cstring>
#include <functional>
#include <iostream>

#include "tests/support/test_files.h"

// Whatever the bytes, a reader either throws an Error that names the file and is safe to print, or gives
// tensors that come back the same when they are saved.
namespace backreel::testing {

inline void require(bool holds, const std::string& what) {
  if (holds) return;
  std::cerr << "broken: " << what << '\n';
  std::abort();
}

inline const TemporaryFolder& scratch() {
  static const TemporaryFolder folder;
  return folder;
}

inline std::string file_of(const std::string& name, const uint8_t* bytes, size_t count) {
  write_bytes(scratch() / name, {reinterpret_cast<const char*>(bytes), count});
  return scratch() / name;
}

inline bool succeeds(const std::function<void()>& read) {
  try {
    read();
    return true;
  } catch (const Error& error) {
    const std::string text = error.what();
    require(text.find(scratch().path()) != std::string::npos && printable(text) == text, text);
    return false;
  }
}

inline void require_same(const Tensor& a, const Tensor& b) {
  const size_t bytes = a.numel() * element_size(a.dtype());
  require(a.dtype() == b.dtype() && a.shape() == b.shape() &&
              (bytes == 0 || std::memcmp(a.raw_data(), b.raw_data(), bytes) == 0),
          "a tensor did not come back");
}

inline void try_safetensors(const std::string& path) {
  std::optional<SafetensorsFile> file;
  if (!succeeds([&] { file.emplace(path); }) || !file) return;
  TensorMap tensors;
  for (const auto& entry : file->tensors()) {
    succeeds([&] { tensors.emplace(entry.first, file->load(entry.first)); });
  }
  save_safetensors(scratch() / "copy", tensors, {file->metadata()});
  const SafetensorsFile copy(scratch() / "copy");
  Metadata expected = file->metadata();
  expected.emplace("format", "pt");
  require(copy.metadata() == expected, "the metadata did not come back");
  for (const auto& [name, tensor] : tensors) require_same(copy.load(name), tensor);
}

}  // namespace backreel::testing
