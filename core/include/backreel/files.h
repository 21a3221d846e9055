#pragma once

#include <backreel/tensor.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// @file
/// Safetensors and NumPy files. Loaded tensors are contiguous and untracked. A save takes any device and
/// layout, and is atomic: it replaces the old file only when the new one is complete on disk.
namespace backreel {

namespace detail {
class PathLock;
class SafetensorsReader;
}  // namespace detail

/// Tensors by name.
using TensorMap = std::map<std::string, Tensor>;
/// The metadata strings in a safetensors file's header, by key.
using Metadata = std::map<std::string, std::string>;

/// A tensor's entry in a file's header.
struct StoredTensor {
  std::string stored_dtype;         ///< As the file spells it, such as "BF16".
  std::optional<DType> dtype;       ///< The dtype that holds it exactly, if any: i32 for "U16".
  std::vector<std::int64_t> shape;  ///< It may have more axes than a Tensor can.
  std::uint64_t bytes = 0;          ///< Its size in the file.
};

/// An open safetensors file, whose header has been checked and whose tensors are read on request.
class SafetensorsFile {
 public:
  /// Takes a file, the index.json of a sharded model, or a folder that holds one of either.
  explicit SafetensorsFile(const std::filesystem::path& path);

  /// The header's entries, by name.
  const std::map<std::string, StoredTensor>& tensors() const&;
  /// The header's metadata. For a sharded model, that of all its shards.
  const Metadata& metadata() const&;
  /// @{ A temporary returns a copy, so that a loop over `SafetensorsFile(path).tensors()` is safe.
  std::map<std::string, StoredTensor> tensors() const&& { return tensors(); }
  Metadata metadata() const&& { return metadata(); }
  /// @}
  /// Reads one tensor, and checks it if it has a checksum.
  Tensor load(const std::string& name, Device device = Device::cpu()) const;

 private:
  std::shared_ptr<const detail::SafetensorsReader> reader_;
};

/// Loads every tensor, from any path that SafetensorsFile takes.
TensorMap load_safetensors(const std::filesystem::path& path, Device device = Device::cpu());

/// How `save_safetensors` writes.
struct SafetensorsOptions {
  /// Unless it has a "format", the file also gets "format": "pt", which Hugging Face transformers asks for.
  Metadata metadata = {};
  /// For a sharded model; the default is 5 GB. A larger tensor gets a shard of its own.
  std::optional<std::uint64_t> max_shard_bytes = {};
};

/// Writes one file. A path that ends in "index.json" gives a sharded model, with the shards beside it.
void save_safetensors(const std::filesystem::path& path, const TensorMap& tensors,
                      const SafetensorsOptions& options = {});

/// Reads a NumPy array. uint16 becomes i32, and uint32 becomes i64. So does uint64, if every value fits.
Tensor load_npy(const std::filesystem::path& path, Device device = Device::cpu());

/// Every array that np.savez or np.savez_compressed wrote, by its name, each as `load_npy` gives it.
TensorMap load_npz(const std::filesystem::path& path, Device device = Device::cpu());

/// How `save_npy` writes.
struct NpyOptions {
  int version = 1;             ///< Of the format: 1, 2 or 3.
  bool big_endian = false;     ///< The byte order in the file.
  bool fortran_order = false;  ///< Writes the elements in column-major order.
};

/// Writes a NumPy array. The format has neither bf16 nor f8.
void save_npy(const std::filesystem::path& path, const Tensor& tensor, const NpyOptions& options = {});

/// An advisory lock on a path, such as a run's checkpoint, held until its last copy is destroyed or the
/// process ends. The file need not exist, and loads and saves ignore the lock.
class FileLock {
 public:
  /// Throws if another FileLock, in any process, holds the path.
  [[nodiscard]] explicit FileLock(const std::filesystem::path& path);

 private:
  std::shared_ptr<const detail::PathLock> lock_;
};

/// Makes a name read from a file safe to print: control characters and invalid UTF-8 become `\xNN`.
std::string printable(std::string_view bytes);

}  // namespace backreel
