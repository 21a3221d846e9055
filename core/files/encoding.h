#pragma once

#include "core/files/file_checks.h"

// Decodes a file's elements to a dtype that holds them exactly.
namespace backreel::detail {

// All but `plain` are types that backreel lacks.
enum class Element { plain, u16, u32, u64, f8e8m0, f8e4m3fnuz, f8e5m2fnuz, f4e2m1 };

struct Encoding {
  DType dtype = u8;  // Of the decoded elements, which are at least as wide.
  Element element = Element::plain;
  bool is_big_endian = false;

  size_t bits() const;  // Of a stored element.
};

// Decodes in place the stored elements at the start of a dense CPU tensor's memory. With `skips_nibble`, the
// first lies in the high half of its byte.
void decode(const FileChecks& check, const Tensor& host, Encoding encoding, bool skips_nibble);

void swap_byte_order(void* elements, size_t count, size_t width);

}  // namespace backreel::detail
