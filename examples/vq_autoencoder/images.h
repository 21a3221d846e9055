// Makes images to learn from, and cuts them into patches.
#pragma once

#include <backreel/backreel.h>

#include <cstdint>

namespace vq {

namespace br = backreel;

constexpr std::int64_t kImageSide = 48;
constexpr std::int64_t kPatchSide = 4;
constexpr std::int64_t kPatchesAcross = kImageSide / kPatchSide;
constexpr std::int64_t kChannels = 3;
constexpr std::int64_t kPatchSize = kPatchSide * kPatchSide * kChannels;

// Discs and squares on a plain ground, as [count, row, column, channel] with values from 0 to 1.
inline br::Tensor random_images(std::int64_t count, br::Device device) {
  constexpr int kShapes = 4;
  const br::Options on_device{.device = device};
  const br::Tensor palette = br::tensor({0.10, 0.14, 0.25,   // Navy.
                                         0.96, 0.93, 0.85,   // Cream.
                                         0.88, 0.26, 0.21,   // Red.
                                         0.98, 0.76, 0.18,   // Yellow.
                                         0.13, 0.60, 0.62},  // Teal.
                                        {5, kChannels}, {.dtype = br::f32, .device = device});
  // Each of these draws once for each image, and broadcasts over its pixels.
  const auto colour = [&] { return br::embedding(br::randint(0, palette.size(0), {count, 1, 1}), palette); };
  const auto fraction = [&] { return br::rand({count, 1, 1, 1}, on_device); };

  const br::Tensor pixels = br::linspace(0, kImageSide - 1, kImageSide, on_device);
  br::Tensor images = colour();
  for (int shape = 0; shape < kShapes; ++shape) {
    const br::Tensor down = br::abs(pixels.reshape({-1, 1, 1}) - (kImageSide * fraction()));
    const br::Tensor across = br::abs(pixels.reshape({-1, 1}) - (kImageSide * fraction()));
    const br::Tensor from_centre = br::where(
        fraction() < 0.5, br::sqrt(br::square(down) + br::square(across)), br::maximum(down, across));
    const br::Tensor radius = kImageSide * (0.12 + (0.18 * fraction()));
    const br::Tensor coverage = br::clamp(radius - from_centre, 0, 1);
    images = images + (coverage * (colour() - images));
  }
  return images;
}

// As [patches, kPatchSize].
inline br::Tensor to_patches(const br::Tensor& images) {
  return images.reshape({-1, kPatchSide, kPatchesAcross, kPatchSide * kChannels})
      .transpose(1, 2)
      .reshape({-1, kPatchSize});
}

inline br::Tensor to_images(const br::Tensor& patches) {
  return patches.reshape({-1, kPatchesAcross, kPatchSide, kPatchSide * kChannels})
      .transpose(1, 2)
      .reshape({-1, kImageSide, kImageSide, kChannels});
}

}  // namespace vq
