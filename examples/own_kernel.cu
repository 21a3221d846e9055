// An op with CUDA kernels of its own: snake(x, alpha) = x + sin(alpha * x)^2 / alpha, one alpha per column.
// Each thread computes one element.
#include <backreel/backreel.h>

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <iostream>
#include <string>

namespace br = backreel;

namespace {

constexpr int kThreads = 256;

template <class T>
struct Forward {
  const T *x, *alpha;
  T* y;
  std::int64_t width;

  __host__ __device__ void operator()(std::int64_t i) const {
    const T a = alpha[i % width], sine = std::sin(a * x[i]);
    y[i] = x[i] + sine * sine / a;
  }
};

template <class T>
struct Backward {
  const T *x, *alpha, *dy;
  T *dx, *dalpha_terms;
  std::int64_t width;

  __host__ __device__ void operator()(std::int64_t i) const {
    const T a = alpha[i % width], sine = std::sin(a * x[i]), slope = std::sin(2 * a * x[i]);
    dx[i] = dy[i] * (1 + slope);
    dalpha_terms[i] = dy[i] * (x[i] * slope - sine * sine / a) / a;
  }
};

template <class Body>
__global__ void for_each_kernel(std::int64_t count, Body body) {
  const std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) body(i);
}

template <class Body>
void for_each(br::Device device, std::int64_t count, Body body) {
  if (device.is_cpu()) {
    for (std::int64_t i = 0; i < count; ++i) body(i);
  } else if (count > 0) {  // CUDA refuses a grid of no blocks.
    const auto blocks = static_cast<unsigned>((count + kThreads - 1) / kThreads);
    for_each_kernel<<<blocks, kThreads, 0, br::cuda_stream(device)>>>(count, body);
    const cudaError_t status = cudaGetLastError();
    if (status != cudaSuccess) throw br::Error(std::string("snake: ") + cudaGetErrorString(status));
  }
}

template <class T>
br::Tensor snake_as(const br::Tensor& x, const br::Tensor& alpha) {
  const std::int64_t width = x.size(1);
  const br::Tensor y = br::empty_like(x);
  for_each(x.device(), x.numel(), Forward<T>{x.data<T>(), alpha.data<T>(), y.data<T>(), width});
  return br::record("snake", {x, alpha}, y, [x, alpha, width](const br::Tensor& grad) {
    const br::Tensor dy = grad.contiguous();  // The gradient of a sum arrives with stride 0.
    const br::Tensor dx = br::empty_like(x), terms = br::empty_like(x);
    const Backward<T> body{x.data<T>(), alpha.data<T>(), dy.data<T>(), dx.data<T>(), terms.data<T>(), width};
    for_each(x.device(), x.numel(), body);
    // Atomics in the kernel would save this pass, but give other bits on each run.
    return br::Tensors{dx, br::sum(terms, 0)};
  });
}

br::Tensor snake(const br::Tensor& x, const br::Tensor& alpha) {
  if (x.dim() != 2 || alpha.shape() != br::Shape{x.size(1)} || alpha.device() != x.device()) {
    throw br::Error("snake: needs x [rows, width] and alpha [width] on one device");
  }
  if (x.dtype() == br::f32) return snake_as<float>(x.contiguous(), alpha.contiguous());
  if (x.dtype() == br::f64) return snake_as<double>(x.contiguous(), alpha.contiguous());
  throw br::Error("snake: needs f32 or f64, not " + std::string(br::dtype_name(x.dtype())));
}

}  // namespace

int main() {
  const br::Options options{.device = br::Device::best()};
  const br::Tensor x = br::randn({300, 5}, options);
  const br::Tensor alpha = br::rand({5}, options) + 0.5;
  const auto op = [](const br::Tensors& in) { return snake(in[0], in[1]); };

  // The two checks compare the op with itself, so neither would notice a wrong formula.
  br::assert_close(snake(x, alpha), x + br::square(br::sin(alpha * x)) / alpha);
  const br::CheckReport slopes = br::gradcheck(op, {x.slice(0, 0, 5).transpose(0, 1), alpha});
  const br::CheckReport devices = br::compare_with_cpu(op, {x, alpha});
  std::cout << "finite differences on " << options.device << '\n'
            << slopes << "\nbeside the CPU\n"
            << devices;
  return slopes.passed() && devices.passed() ? 0 : 1;
}
