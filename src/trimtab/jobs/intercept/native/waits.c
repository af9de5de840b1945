// Makes waits for the GPU sleep, unless the program has chosen how to wait.
#include "waits.h"

unsigned sleeping(unsigned flags) {
  return flags & CTX_SCHED_MASK ? flags : flags | CTX_SCHED_BLOCKING_SYNC;
}

void make_primary_sleep(CUdevice device) {
  unsigned flags;
  int is_active;
  if (real.cuDevicePrimaryCtxSetFlags_v2 &&
      real.cuDevicePrimaryCtxGetState(device, &flags, &is_active) == CUDA_SUCCESS &&
      flags != sleeping(flags)) {
    // The state may include CTX_MAP_HOST, which is always on and is not among the flags to set.
    real.cuDevicePrimaryCtxSetFlags_v2(device, sleeping(flags) & ~CTX_MAP_HOST);
  }
}

// Already here, in case CUDA's runtime starts a primary context by a private way. This makes none.
CUresult hook_cuInit(unsigned flags) {
  CUresult error = real.cuInit(flags);
  int count;
  if (!error && real.cuDeviceGetCount(&count) == CUDA_SUCCESS) {
    for (CUdevice device = 0; device < count; device++) {
      make_primary_sleep(device);
    }
  }
  return error;
}

CUresult hook_cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags) {
  return real.cuDevicePrimaryCtxSetFlags(device, sleeping(flags));
}

CUresult hook_cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags) {
  return real.cuDevicePrimaryCtxSetFlags_v2(device, sleeping(flags));
}

CUresult hook_cuCtxSetFlags(unsigned flags) {
  return real.cuCtxSetFlags(sleeping(flags));
}

// CUDA documents that a wait for an event spins unless the event itself has this flag.
CUresult hook_cuEventCreate(CUevent* event, unsigned flags) {
  unsigned of_context;
  if (real.cuCtxGetFlags(&of_context) == CUDA_SUCCESS &&
      (of_context & CTX_SCHED_MASK) == CTX_SCHED_BLOCKING_SYNC) {
    flags |= EVENT_BLOCKING_SYNC;
  }
  return real.cuEventCreate(event, flags);
}
