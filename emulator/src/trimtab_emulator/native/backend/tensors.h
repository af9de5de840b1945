// Device tensors seen as what they are underneath: ranges of host memory.
#pragma once

#include <ATen/core/Tensor.h>

#include "races.h"

namespace emulator {

// A CPU storage over the same bytes, which does not own them.
c10::Storage host_alias(const c10::Storage& storage);

// A tensor on the storage's device, with the dtype and geometry of `like`.
at::Tensor tensor_over(c10::Storage storage, const at::Tensor& like);

// A device tensor may lie in pinned host memory, which a card can reach over the bus. This lands
// the copies that a use of it must see, and returns the bytes that would cross. It takes the
// StateLock.
int64_t reach_over_bus(const at::Tensor& tensor, bool writes);

// Checks and records one use of a device tensor. Call it under the StateLock.
void access_tensor(const at::Tensor& tensor, Step step, bool writes, const char* operation);

}  // namespace emulator
