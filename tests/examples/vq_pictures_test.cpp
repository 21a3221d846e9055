// How the autoencoder's example cuts images up, and draws them.
#include "examples/vq_autoencoder/images.h"
#include "examples/vq_autoencoder/picture.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("vq example: patches are squares of the image, and go back together") {
  const Tensor images = normal({2, vq::kImageSide, vq::kImageSide, 3}, device);
  const Tensor patches = vq::to_patches(images);
  expect_same_bits(patches.select(0, vq::kPatchesAcross + 2),
                   images.select(0, 0).slice(0, 4, 8).slice(1, 8, 12).reshape({-1}));
  expect_same_bits(vq::to_images(patches), images);
}

CPU_TEST("vq example: a BMP file runs from the bottom up and from blue to red, in padded rows") {
  const std::string file = vq::as_bmp(floats({1, 0.5, 0, -3, 0.2, 7}, {2, 1, 3}, device));
  std::vector<std::uint8_t> expected{'B', 'M', 62, 0, 0, 0, 0, 0, 0, 0, 54, 0, 0, 0,  40,
                                     0,   0,   0,  1, 0, 0, 0, 2, 0, 0, 0,  1, 0, 24, 0};
  expected.resize(54);
  expected.insert(expected.end(), {255, 51, 0, 0, 0, 128, 255, 0});
  CHECK(file == std::string(expected.begin(), expected.end()));
}

CPU_TEST("vq example: a picture that cannot be written is an error") {
  CHECK_THROWS_WITH(vq::write_bmp("no/such/folder.bmp", zeros({1, 1, 3})),
                    "cannot write 'no/such/folder.bmp': No such file or directory");
}

}  // namespace
}  // namespace backreel::testing
