#pragma once

#include <backreel/tensor.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace bench {

namespace br = backreel;

// The memory of a contiguous tensor, on its device. An undefined tensor has none.
inline std::span<std::byte> bytes_of(const br::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {static_cast<std::byte*>(tensor.raw_data()), tensor.numel() * br::element_size(tensor.dtype())};
}

// a @ b. Each is a contiguous matrix, or the transpose of one.
struct Gemm {
  br::Tensor a, b;
  // The CPU ignores these two.
  br::DType out_dtype;
  bool allow_tf32 = false;
};

// Contiguous tensors that start where their buffers do. Any may be undefined.
struct Traffic {
  br::Tensor read, also_read = {}, written = {};
};

// A device's timer, and the operations that floors are made of: a dense GEMM, a copy, and reads and writes.
class Machine {
 public:
  explicit Machine(br::Device device) : device_(device) {}
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  virtual ~Machine() = default;

  br::Device device() const { return device_; }
  virtual std::string hardware() const = 0;

  // The microseconds that one call takes.
  virtual double time(const std::function<void()>& call) = 0;

  virtual br::Tensor gemm(const Gemm& problem) = 0;
  virtual void copy(const br::Tensor& source, const br::Tensor& destination) = 0;
  // Loads `read` and `also_read` and zeroes `written`, at memory bandwidth. It may skip a tensor's last
  // bytes, which do not fill a vector.
  virtual void read_write(const Traffic& traffic) = 0;

 private:
  br::Device device_;
};

std::unique_ptr<Machine> cpu_machine();
std::unique_ptr<Machine> gpu_machine(br::Device device);

inline std::unique_ptr<Machine> machine_for(br::Device device) {
  return device.is_cpu() ? cpu_machine() : gpu_machine(device);
}

}  // namespace bench
