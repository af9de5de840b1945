// The functions of libcuda that PyTorch's back end calls.
#pragma once

#include "../driver/process.h"

namespace emulator::libcuda {

struct Context;
struct Physical;

// How both CUmemAllocationProp and CUmemPoolProps begin. The defaults are for a card's memory.
struct Placement {
  int type = 1, handle_types = 0, location_type = 1, location = 0;
};

// Bytes that the calling thread's cuMemRelease leaves charged, and its cuMemCreate takes over. So
// an expandable segment can give back part of a handle, and no other process can take the rest.
int64_t& carried_bytes();

extern "C" {
Status cuInit(unsigned flags);
Status cuDeviceTotalMem_v2(size_t* bytes, int device);
Status cuDevicePrimaryCtxRetain(Context** context, int device);
Status cuCtxPushCurrent_v2(Context* context);
Status cuCtxPopCurrent_v2(Context** context);
Status cuMemGetInfo_v2(size_t* free, size_t* total);
Status cuMemCreate(Physical** handle, size_t bytes, const Placement* placement, uint64_t flags);
Status cuMemRelease(Physical* handle);
}

}  // namespace emulator::libcuda
