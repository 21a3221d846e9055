#pragma once

#include <list>

#include "core/files/checksums.h"
#include "core/files/elements.h"

namespace backreel::detail {

// The implementation of SafetensorsFile: one file, or all the shards of an index.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const FileChecks& check);
  SafetensorsReader(const SafetensorsReader&) = delete;
  SafetensorsReader& operator=(const SafetensorsReader&) = delete;

  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  const Metadata& metadata() const { return metadata_; }

  Tensor load(const std::string& name, Device device) const;
  // Throws before it reads any, unless all can be loaded.
  TensorMap load_all(Device device) const;

  // The rest take tensors of the shapes that are stored under their names.

  // Throws unless those that have checksums match them.
  void verify(const TensorMap& tensors) const;
  // Throws unless those without checksums can be read in full.
  void check_readable(const TensorMap& tensors) const;
  // Converts where the dtypes differ. It does not verify.
  void read_into(const TensorMap& destinations) const;
  // Calls read_pieces on the tensor of that name.
  void for_each_piece(const std::string& name, const Tensor& tensor, const PieceVisitor& visit) const;
  // Whether the two have the same dtype and bytes.
  bool stores_alike(const std::string& name, const std::string& other) const;

 private:
  struct Location {
    const InputFile* file;
    uint64_t offset, bytes;
    std::optional<Encoding> encoding;
    std::optional<uint64_t> checksum;

    FileRange range() const { return {file, offset, bytes}; }
  };
  using Located = std::pair<const Location*, const TensorMap::value_type*>;

  // For sequential reads.
  std::vector<Located> in_file_order(const TensorMap& tensors) const;
  // Throws for a dtype that is unknown.
  Encoding encoding_of(const std::string& name) const;
  void open_shards(const InputFile& index_file);
  void add(const std::string& name, const InputFile& file, const SafetensorsHeader::Entry& entry);
  // Throws unless there is such a tensor, and a Tensor can hold it.
  std::pair<Shape, DType> loadable(const std::string& name) const;

  FileChecks check_;
  std::list<InputFile> files_;
  std::map<std::string, StoredTensor> tensors_;
  std::map<std::string, Location> locations_;
  Metadata metadata_;
  bool has_checksums_ = false;
};

}  // namespace backreel::detail
