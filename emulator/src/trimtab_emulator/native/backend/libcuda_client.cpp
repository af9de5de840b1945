#include "libcuda_client.h"

#include <map>

#include "../libcuda/api.h"

namespace emulator {
namespace {

std::atomic<libcuda::Context*> retained[kMaxGpus];

std::multimap<int64_t, libcuda::Physical*>& handles_by_size(int device) {
  static auto* all = new std::multimap<int64_t, libcuda::Physical*>[kMaxGpus];
  return all[device];
}

}  // namespace

Status retain_context(int device) {
  if (!in_bad_fork() && device >= 0 && device < device_count() && !retained[device]) {
    libcuda::Context* context;
    libcuda::cuInit(0);
    if (Status error = libcuda::cuDevicePrimaryCtxRetain(&context, device)) {
      return error;
    }
    retained[device] = context;
  }
  return open_context(device);
}

int64_t total_memory(int device) {
  size_t total = machine()->memory;
  libcuda::cuInit(0);
  libcuda::cuDeviceTotalMem_v2(&total, device);
  return total;
}

int64_t free_memory(int device) {
  size_t free = free_bytes(gpu_of(device)), total;
  if (retained[device] && libcuda::cuCtxPushCurrent_v2(retained[device]) == kSuccess) {
    libcuda::cuMemGetInfo_v2(&free, &total);
    libcuda::cuCtxPopCurrent_v2(nullptr);
  }
  return free;
}

bool take_memory(int device, int64_t bytes) {
  libcuda::Physical* handle;
  libcuda::Placement placement{.location = device};
  if (bytes == 0 || libcuda::cuMemCreate(&handle, bytes, &placement, 0) != kSuccess) {
    return bytes == 0;
  }
  handles_by_size(device).emplace(bytes, handle);
  return true;
}

void return_memory(int device, int64_t bytes) {
  auto& handles = handles_by_size(device);
  while (bytes > 0 && !handles.empty()) {
    auto best = handles.lower_bound(bytes);
    auto [size, handle] = *(best == handles.end() ? --best : best);
    handles.erase(best);
    int64_t rest = std::max<int64_t>(0, size - bytes);
    bytes -= size - rest;
    libcuda::carried_bytes() = rest;
    libcuda::cuMemRelease(handle);
    take_memory(device, rest);
    libcuda::carried_bytes() = 0;
  }
  if (bytes > 0) {  // a rest for which a handle was refused
    release(gpu_of(device), bytes);
  }
}

}  // namespace emulator
