#pragma once

#include <algorithm>
#include <streambuf>

#include "core/files/input_file.h"

namespace backreel::detail {

// A header, read a block at a time, so that a bad one fails before the rest of it is in memory.
class HeaderBuffer : public std::streambuf {
 public:
  HeaderBuffer(const Input& file, uint64_t offset, uint64_t bytes)
      : file_(file), next_(offset), end_(offset + bytes) {
    file.check_header(offset, bytes);
  }

  // The file offset of the next byte.
  uint64_t position() const { return next_ - (egptr() - gptr()); }

 protected:
  // Called on each block before it is parsed, and may shorten it.
  virtual void filter(std::string& /*block*/) {}

  int_type underflow() override {
    constexpr uint64_t kBlockBytes = 65536;
    block_.clear();
    while (block_.empty() && next_ < end_) {
      block_ = file_.read_up_to(next_, std::min(end_ - next_, kBlockBytes));
      next_ += block_.size();
      filter(block_);
    }
    setg(block_.data(), block_.data(), block_.data() + block_.size());
    return block_.empty() ? traits_type::eof() : traits_type::to_int_type(block_[0]);
  }

 private:
  const Input& file_;
  uint64_t next_, end_;
  std::string block_;
};

}  // namespace backreel::detail
