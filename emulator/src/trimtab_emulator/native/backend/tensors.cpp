#include "tensors.h"

#include <c10/core/CPUAllocator.h>

#include "allocator.h"
#include "flights.h"
#include "pinned.h"

namespace emulator {
namespace {

Region region_of(const at::Tensor& tensor) {
  int64_t item = tensor.itemsize();
  if (tensor.is_non_overlapping_and_dense()) {
    return {tensor.storage_offset() * item, tensor.numel() * item};
  }
  std::vector<Region::Repeat> axes;
  for (int64_t axis = 0; axis < tensor.dim(); axis++) {
    if (tensor.size(axis) > 1 && tensor.stride(axis) > 0) {
      axes.push_back({tensor.size(axis), tensor.stride(axis) * item});
    }
  }
  std::sort(axes.begin(), axes.end(), [](auto a, auto b) { return a.stride < b.stride; });
  Region region{tensor.storage_offset() * item, item};
  for (auto axis : axes) {
    if (axis.stride <= region.length) {  // leaves no gaps
      region.length += (axis.count - 1) * axis.stride;
    } else {
      region.repeats.push_back(axis);
    }
  }
  return region;
}

}  // namespace

c10::Storage host_alias(const c10::Storage& storage) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(),
          c10::DataPtr(const_cast<void*>(storage.data()), c10::Device(c10::kCPU)),
          c10::GetCPUAllocator(), storage.resizable()};
}

at::Tensor tensor_over(c10::Storage storage, const at::Tensor& like) {
  auto key = storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA;
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

int64_t reach_over_bus(const at::Tensor& tensor, bool writes) {
  const c10::Storage& storage = tensor.storage();
  if (block_of(storage.data_ptr()) || !storage.data() || !is_pinned(storage.data())) {
    return 0;
  }
  land_overlapping(static_cast<const char*>(storage.data()), storage.nbytes(), writes);
  return std::min(tensor.nbytes(), storage.nbytes());
}

void access_tensor(const at::Tensor& tensor, Step step, bool writes, const char* operation) {
  if (tensor.numel() == 0) {
    return;
  }
  Access access{step, region_of(tensor), writes, operation};
  if (Block* block = block_of(tensor.storage().data_ptr())) {
    block->history.check_and_add(std::move(access));
  } else {
    access_pinned(static_cast<const char*>(tensor.storage().data()), std::move(access));
  }
}

}  // namespace emulator
