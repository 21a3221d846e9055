// For exchange_with_python.py. Usage: copy_tensors SOURCE COPY VALUES ...
// Loads each SOURCE and saves it as COPY. VALUES gets it in f64, which shows how its bits were understood.
#include <backreel/files.h>

#include <iostream>

namespace br = backreel;

namespace {

void copy(const std::string& source, const std::string& same, const std::string& values) {
  if (source.ends_with(".npy")) {
    const br::Tensor loaded = br::load_npy(source);
    br::save_npy(same, loaded);
    br::save_npy(values, loaded.to(br::f64), {.version = 3, .big_endian = true, .fortran_order = true});
    return;
  }
  br::TensorMap tensors = br::load_safetensors(source);
  br::SafetensorsOptions options{br::SafetensorsFile(source).metadata()};
  if (same.ends_with(".json")) options.max_shard_bytes = 1000;
  br::save_safetensors(same, tensors, options);
  for (auto& [name, tensor] : tensors) tensor = tensor.to(br::f64);
  br::save_safetensors(values, tensors);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    for (int i = 1; i + 2 < argc; i += 3) copy(argv[i], argv[i + 1], argv[i + 2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
