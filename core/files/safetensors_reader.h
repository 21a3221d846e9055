#pragma once

#include <list>

#include "files/safetensors_header.h"

namespace backreel::detail {

// What stands behind a SafetensorsFile: one file, or all the shards of an index.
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
  // Each has the shape and dtype that are stored under its name.
  void read_into(const TensorMap& destinations) const;
  // Throws unless the disk gives all of its bytes.
  void check_readable(const std::string& name) const;

 private:
  struct Place {
    const InputFile* file;
    uint64_t offset;

    auto operator<=>(const Place&) const = default;
  };

  void open_shards(const InputFile& index_file);
  void add(const std::string& name, const InputFile& file, const SafetensorsHeader::Entry& entry);
  // Throws unless there is such a tensor, and a Tensor can hold it.
  std::pair<Shape, DType> loadable(const std::string& name) const;

  FileChecks check_;
  std::list<InputFile> files_;
  std::map<std::string, StoredTensor> tensors_;
  std::map<std::string, Place> places_;
  Metadata metadata_;
};

}  // namespace backreel::detail
