#include "core/files/npy.h"

#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;

// A view whose row-major order is the order in the file.
Tensor in_stored_order(const Tensor& tensor, bool is_fortran_order) {
  return is_fortran_order ? view_of(tensor, reversed(tensor.shape()), reversed(tensor.strides())) : tensor;
}

}  // namespace

Tensor detail::read_npy(const Input& file, Device device) {
  const NpyHeader header = read_loadable_npy_header(file);
  Tensor result = allocate(header.stored.shape, header.encoding.dtype, device, Fit::exact);
  read_elements(file, header.offset, in_stored_order(result, header.is_fortran_order), header.encoding);
  return result;
}

Tensor load_npy(const std::filesystem::path& path, Device device) {
  const FileCall call("load_npy");
  return read_npy(InputFile(call.checks_for(path)), device);
}

void save_npy(const std::filesystem::path& path, const Tensor& tensor, const NpyOptions& options) {
  const FileCall call("save_npy");
  const FileChecks check = call.checks_for(path);
  check.that(tensor.defined(), "the tensor is undefined");
  const std::string header = format_npy_header(check, tensor, options);
  OutputFile file(check);
  file.write(header);
  write_elements(file, in_stored_order(tensor, options.fortran_order), options.big_endian);
  file.commit();
}

}  // namespace backreel
