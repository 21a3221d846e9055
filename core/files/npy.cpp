#include <backreel/files.h>

#include "files/npy_header.h"
#include "layout.h"
#include "tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;

// A view whose row-major order is the order in the file.
Tensor in_stored_order(const Tensor& tensor, bool is_fortran_order) {
  return is_fortran_order ? view_of(tensor, reversed(tensor.shape()), reversed(tensor.strides())) : tensor;
}

}  // namespace

Tensor load_npy(const std::filesystem::path& path, Device device) {
  const FileCall call("load_npy");
  const InputFile file(call.checks_for(path));
  const NpyHeader header = read_npy_header(file);
  const DType dtype = loadable_dtype(file.check(), header);
  const Shape shape = loadable_shape(file.check(), "its array", header.stored.shape);
  Tensor result = allocate(shape, dtype, device, Fit::exact);
  read_elements(file, header.offset, in_stored_order(result, header.is_fortran_order), header.encoding);
  return result;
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
