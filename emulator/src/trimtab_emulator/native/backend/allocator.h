// Device memory as PyTorch sees it: allocation, retry, the out-of-memory error and statistics.
#pragma once

#include "cache.h"

namespace emulator {

c10::DeviceAllocator* device_allocator();

// Charges host memory to the current stream of the current device, and relabels it as device
// memory. This is how the results of CPU kernels reach the device without a copy.
c10::DataPtr adopt(c10::DataPtr bytes, size_t size);

// Counts a failed allocation, and throws what PyTorch would. It takes the StateLock.
[[noreturn]] void throw_out_of_memory(int device, int64_t requested);

// Null for memory that this allocator does not own.
Block* block_of(const c10::DataPtr& pointer);

// Use it under the StateLock.
Cache& cache_of(int device);

// Tensors that die with the interpreter are never reused, so freeing them is no race.
void stop_checking_frees();

}  // namespace emulator
