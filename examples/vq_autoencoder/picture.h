// Lays images out in pairs, and writes the picture as a BMP file.
#pragma once

#include <backreel/backreel.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <stdexcept>
#include <string>

namespace vq {

namespace br = backreel;

// Takes two sets of [count, row, column, channel], and gives one [row, column, channel] on a grey ground.
inline br::Tensor side_by_side(const br::Tensor& left, const br::Tensor& right, std::int64_t pairs_across) {
  constexpr std::int64_t kMargin = 4;
  const std::int64_t height = left.size(1);
  const std::int64_t width = left.size(2);
  const std::int64_t cell_height = height + (2 * kMargin);
  const std::int64_t cell_width = (2 * width) + 1 + (2 * kMargin);
  const br::Tensor cells = br::full({left.size(0), cell_height, cell_width, 3}, 0.6);
  const br::Tensor inside = cells.slice(1, kMargin, -kMargin).slice(2, kMargin, -kMargin);
  inside.slice(2, 0, width).copy_(left);
  inside.slice(2, width + 1, inside.size(2)).copy_(right);
  return cells.reshape({-1, pairs_across, cell_height, cell_width * 3})
      .transpose(1, 2)
      .reshape({-1, pairs_across * cell_width, 3});
}

// Each pixel of [row, column, channel] becomes a square, since viewers blur what they enlarge.
inline br::Tensor enlarged(const br::Tensor& picture, std::int64_t factor) {
  return picture.unsqueeze(1)
      .unsqueeze(3)
      .expand({-1, factor, -1, factor, -1})
      .reshape({picture.size(0) * factor, picture.size(1) * factor, -1});
}

// Takes [row, column, 3]: red, green and blue from 0 to 1.
inline std::string as_bmp(const br::Tensor& picture) {
  constexpr std::int64_t kFileHeaderBytes = 14;
  constexpr std::int64_t kInfoHeaderBytes = 40;
  constexpr std::int64_t kPixelsStart = kFileHeaderBytes + kInfoHeaderBytes;
  const std::int64_t height = picture.size(0);
  const std::int64_t width = picture.size(1);
  const std::int64_t padding = width % 4;  // Rows take a multiple of 4 bytes.

  std::string file = "BM";
  const auto append = [&file](std::int64_t little_endian, int bytes) {
    for (int i = 0; i < bytes; ++i) file += static_cast<char>(little_endian >> (8 * i));
  };
  append(kPixelsStart + (height * ((3 * width) + padding)), 4);
  append(0, 4);  // Reserved.
  append(kPixelsStart, 4);
  append(kInfoHeaderBytes, 4);
  append(width, 4);
  append(height, 4);
  append(1, 2);                     // Planes.
  append(24, 2);                    // Bits a pixel.
  file.resize(kPixelsStart, '\0');  // No compression, resolution or palette.

  // The format runs from the bottom row up, and from blue to red.
  const auto levels = ((255 * br::clamp(picture, 0, 1)) + 0.5).to_vector<std::uint8_t>();
  for (std::int64_t row = height - 1; row >= 0; --row) {
    for (std::int64_t pixel = row * width; pixel < (row + 1) * width; ++pixel) {
      for (const int channel : {2, 1, 0}) append(levels[(3 * pixel) + channel], 1);
    }
    file.append(padding, '\0');
  }
  return file;
}

inline void write_bmp(const std::string& path, const br::Tensor& picture) {
  const std::string bytes = as_bmp(picture);
  std::ofstream file(path, std::ios::binary);
  file << bytes << std::flush;
  if (!file) throw std::runtime_error("cannot write '" + path + "': " + std::strerror(errno));
}

}  // namespace vq
