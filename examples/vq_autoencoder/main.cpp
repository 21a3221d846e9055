// Trains a vector-quantised autoencoder, which compresses each 4 x 4 patch of an image into one byte.
//
// An encoder maps a patch to a latent vector, `nearest` replaces that by an entry of a learned codebook,
// and a decoder maps the entry back to a patch. The byte is the entry's index: its code.
#include <backreel/backreel.h>

#include <cmath>
#include <iomanip>
#include <iostream>

#include "images.h"
#include "picture.h"

namespace br = backreel;

namespace {

constexpr std::int64_t kCodes = 256;
constexpr std::int64_t kLatentSize = 16;
constexpr std::int64_t kHiddenSize = 64;
constexpr std::int64_t kBatch = 256;
constexpr int kSteps = 1500;
constexpr double kPeakRate = 5e-3;
constexpr double kCommitment = 0.25;

br::Tensor random_weights(std::int64_t inputs, std::int64_t outputs, br::Device device) {
  return (br::randn({inputs, outputs}, {.device = device}) / std::sqrt(inputs)).set_requires_grad();
}

struct TwoLayers {
  TwoLayers(std::int64_t inputs, std::int64_t outputs, br::Device device)
      : first(random_weights(inputs, kHiddenSize, device)),
        bias(br::zeros({kHiddenSize}, {.device = device, .requires_grad = true})),
        second(random_weights(kHiddenSize, outputs, device)) {}

  br::Tensor operator()(const br::Tensor& x) const {
    return br::matmul(br::relu(br::matmul(x, first) + bias), second);
  }

  br::Tensor first, bias, second;
};

struct Autoencoder {
  explicit Autoencoder(br::Device device)
      : encoder(vq::kPatchSize, kLatentSize, device),
        decoder(kLatentSize, vq::kPatchSize, device),
        codebook(random_weights(kCodes, kLatentSize, device)) {}

  br::Tensors parameters() const {
    return {encoder.first, encoder.bias,   encoder.second, decoder.first,
            decoder.bias,  decoder.second, codebook};
  }

  br::Tensor compress(const br::Tensor& patches) const { return br::nearest(encoder(patches), codebook); }
  br::Tensor decompress(const br::Tensor& codes) const { return decoder(br::embedding(codes, codebook)); }

  TwoLayers encoder, decoder;
  br::Tensor codebook;
};

br::Tensor training_loss(const Autoencoder& model, const br::Tensor& patches) {
  const br::Tensor latents = model.encoder(patches);
  const br::Tensor entries = br::embedding(br::nearest(latents, model.codebook), model.codebook);

  // A choice has no gradient. This has the entries' value, but hands its gradient straight to the latents.
  const br::Tensor straight_through = latents + (entries - latents).detach();
  const br::Tensor reconstruction = br::mse_loss(model.decoder(straight_through), patches);
  // That leaves the codebook out. One loss pulls entries to the latents that chose them, and a weaker one
  // keeps the latents from drifting away.
  const br::Tensor codebook = br::mse_loss(entries, latents.detach());
  const br::Tensor commitment = br::mse_loss(latents, entries.detach());
  return reconstruction + codebook + (kCommitment * commitment);
}

// A boolean for each entry of the codebook.
br::Tensor is_used(const br::Tensor& codes) {
  const br::Options on_device{.device = codes.device()};
  return br::index_add(br::zeros({kCodes}, on_device), 0, codes, br::ones(codes.shape(), on_device)) > 0;
}

// An entry that nothing chooses gets no gradient, so it would stay unused. Those move to the latents that
// lie farthest from any entry.
void revive_unused_entries(Autoencoder& model, const br::Tensor& patches) {
  const br::NoGrad no_grad;
  const br::Tensor latents = model.encoder(patches);
  const auto [squared_distances, codes] = br::nearest_with_distances(latents, model.codebook);
  const br::Tensor farthest = br::index_select(latents, 0, br::topk(squared_distances, kCodes).indices);
  model.codebook.copy_(br::where(is_used(codes).unsqueeze(1), model.codebook, farthest));
}

void train(Autoencoder& model, const br::Tensor& patches) {
  const auto sample = [&](std::int64_t count) {
    return br::index_select(patches, 0,
                            br::randint(0, patches.size(0), {count}, {.device = patches.device()}));
  };
  br::AdamW optimizer(model.parameters(), {.weight_decay = 0});
  for (int step = 0; step < kSteps; ++step) {
    // The last steps are left for the revived entries to converge.
    if (step % 50 == 0 && step < kSteps * 3 / 4) revive_unused_entries(model, sample(8 * kBatch));
    optimizer.zero_grad();
    training_loss(model, sample(kBatch)).backward();
    optimizer.set_lr(kPeakRate * (kSteps - step) / kSteps);
    optimizer.step();
  }
}

// Returns whether the model is good enough, on images that it has not seen.
bool run(const std::string& picture_path) {
  const br::Device device = br::Device::best();
  Autoencoder model(device);
  train(model, vq::to_patches(vq::random_images(256, device)));

  const br::NoGrad no_grad;
  const br::Tensor images = vq::random_images(64, device);
  const br::Tensor patches = vq::to_patches(images);
  const br::Tensor codes = model.compress(patches);
  const br::Tensor restored = model.decompress(codes);

  const auto used = br::sum(is_used(codes)).item<std::int64_t>();
  // The mean patch is the best that can be done with no code at all.
  const br::Tensor mean_patch_error = br::mean(br::square(patches - br::mean(patches, 0)));
  const auto error = (br::mse_loss(restored, patches) / mean_patch_error).item<double>();
  std::cout << "on " << device << ", for images that were not trained on:\n"
            << "  codes used: " << used << " of " << kCodes << " (at least half must be)\n"
            << "  squared error: " << std::setprecision(2) << error
            << " of the mean patch's (at most 0.25)\n";

  constexpr std::int64_t kShown = 12;
  const br::Tensor pairs =
      vq::side_by_side(images.slice(0, 0, kShown), vq::to_images(restored).slice(0, 0, kShown), 3);
  vq::write_bmp(picture_path, vq::enlarged(pairs, 3));
  std::cout << "wrote " << picture_path << ": each input, with its reconstruction to the right\n";
  return 2 * used >= kCodes && error <= 0.25;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc > 2 || (argc == 2 && argv[1][0] == '-')) {
    throw std::runtime_error("the only argument is the BMP file to write");
  }
  const std::string picture_path = argc == 2 ? argv[1] : "reconstructions.bmp";
  if (!run(picture_path)) throw std::runtime_error("the model is not good enough");
  return 0;
} catch (const std::exception& error) {
  std::cerr << "vq_autoencoder: " << error.what() << '\n';
  return 1;
}
