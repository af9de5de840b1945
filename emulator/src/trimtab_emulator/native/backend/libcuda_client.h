// Contexts and memory come through libcuda, as a real PyTorch's do. So a tool that sits in front of
// the driver sees PyTorch too, and can refuse it.
#pragma once

#include "../driver/process.h"

namespace emulator {

// As open_context.
Status retain_context(int device);
int64_t total_memory(int device);
int64_t free_memory(int device);

// Use these two under the StateLock. What is returned need not be the size of anything taken.
bool take_memory(int device, int64_t bytes);
void return_memory(int device, int64_t bytes);

}  // namespace emulator
