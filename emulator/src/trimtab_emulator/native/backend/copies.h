// Copies between the host and a device, and between two devices.
#pragma once

#include <ATen/core/Tensor.h>

namespace emulator {

void copy_across(const at::Tensor& to, const at::Tensor& from, bool non_blocking);

}  // namespace emulator
