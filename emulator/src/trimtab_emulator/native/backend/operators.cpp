// Fills the dispatcher's CUDA column. Whatever is not named here goes to run_kernel, or is a
// composite that PyTorch breaks into operators that do.
#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "allocator.h"
#include "copies.h"
#include "kernels.h"
#include "tensors.h"

namespace emulator {
namespace {

using at::Tensor;

constexpr c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
             std::optional<c10::Layout>, std::optional<c10::Device> device,
             std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(c10::kCUDA));
  return at::detail::empty_generic(sizes, device_allocator(), kCudaKeys,
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                     std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                     std::optional<c10::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(c10::kCUDA));
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kCudaKeys,
                                           c10::dtype_or_default(dtype));
}

Tensor& set_empty(Tensor& tensor) {
  return tensor.set_(empty({0}, tensor.scalar_type(), {}, tensor.device(), {}, {}));
}

void record_stream(Tensor& tensor, c10::Stream stream) {
  device_allocator()->recordStream(tensor.storage().data_ptr(), stream);
}

void copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto arguments = torch::jit::last(*stack, 3);
  const Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
  if (to.device() == from.device()) {
    return run_kernel(op, stack);
  }
  copy_across(to, from, arguments[2].toBool());
  torch::jit::drop(*stack, 2);  // leaves `to` as the result
}

// The CPU's versions of these only edit sizes and strides, or ask the storage's own allocator for
// more room, so they work on device tensors as they are.
void edit_metadata(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor& self = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  c10::DeviceGuard guard(self.device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("set_", set_empty);
  library.impl("record_stream", record_stream);
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<&copy>());
  for (const char* name :
       {"_reshape_alias", "as_strided", "is_set_to", "resize_", "set_.source_Storage",
        "set_.source_Storage_storage_offset", "set_.source_Tensor", "unfold", "view",
        "view_as_complex", "view_as_real"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&edit_metadata>());
  }
  // The composite versions of these would look for cuDNN, or make temporaries that a real card's
  // fused kernels do not.
  for (const char* name : {"_convolution", "addr", "addr.out", "convolution",
                           "convolution_backward", "mse_loss", "native_group_norm",
                           "native_layer_norm", "smooth_l1_loss"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
  }
}

}  // namespace emulator
