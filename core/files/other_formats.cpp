#include "core/files/other_formats.h"

#include <cstring>

namespace backreel::detail {
namespace {

// Protocols 2 to 5 open with their number and an opcode. Older ones have no magic, so go by the extension.
bool is_pickle(std::string_view start, const std::filesystem::path& path) {
  if (start.size() > 2 && start[0] == '\x80') return start[1] >= 2 && start[1] <= 5 && start[2] != 0;
  return path.extension() == ".pkl" || path.extension() == ".pickle";
}

const char* advice_for(const Input& file) {
  constexpr size_t kSniffBytes = 400;
  const std::string start = file.read_up_to(0, kSniffBytes);
  const auto holds = [&](std::string_view part) { return start.find(part) != std::string::npos; };
  const bool is_zip = starts_like_zip(file);

  if (start.empty()) return "it is empty";
  if (starts_like_safetensors(file)) return "it is a safetensors file. Use load_safetensors";
  if (start.starts_with(kNpyMagic)) return "it is an npy file. Use load_npy";
  if (start.starts_with("version https://") && holds("oid sha256:")) {
    return "it is a Git LFS pointer, not the data. Run `git lfs pull` in its repository";
  }
  if (is_zip && holds("data.pkl")) return kTorchAdvice;
  if (is_zip) return "it is an npz or another zip archive. Unzip it, or use load_npz";
  if (is_pickle(start, file.check().path())) {
    return "it is a pickle, which could run code. Load it in Python, and save its arrays as safetensors or "
           "npy";
  }
  if (start.starts_with("\x1f\x8b\x08")) return "it is compressed. Run gunzip on it";
  if (start.starts_with("GGUF")) return "it is a GGUF file. Look for the model's safetensors files";
  if (start.starts_with("<") && (holds("<html") || holds("<!DOCTYPE") || holds("<!doctype"))) {
    return "it is a web page, so the download went wrong. Fetch the raw file";
  }
  return nullptr;
}

}  // namespace

bool starts_like_zip(const Input& file) {
  const std::string start = file.read_up_to(0, 4);
  return start == "PK\x03\x04" || start == "PK\x05\x06";
}

bool starts_like_safetensors(const Input& file) {
  uint64_t length = 0;
  const std::string start = file.read_up_to(0, sizeof(length) + 1);
  if (start.size() <= sizeof(length)) return false;
  std::memcpy(&length, start.data(), sizeof(length));
  return length <= kMaxHeaderBytes && start.back() == '{';
}

void refuse_known_format(const Input& file) {
  if (const char* advice = advice_for(file)) file.check().fail(advice);
}

}  // namespace backreel::detail
