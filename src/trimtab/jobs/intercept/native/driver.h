// The part of CUDA's driver API that the library uses, so that building it needs no CUDA toolkit.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef int CUresult, CUdevice;
typedef uint64_t CUdeviceptr, CUhandle;
typedef void *CUcontext, *CUstream, *CUevent, *CUpool;

enum { CUDA_SUCCESS = 0, CUDA_ERROR_OUT_OF_MEMORY = 2 };
enum { CTX_SCHED_BLOCKING_SYNC = 4, CTX_SCHED_MASK = 7, CTX_MAP_HOST = 8 };
enum { EVENT_BLOCKING_SYNC = 1 };
enum { ALLOCATION_PINNED = 1, LOCATION_DEVICE = 1 };
enum { POOL_RESERVED_BYTES = 5, POOL_USED_BYTES = 7 };
enum { CAPTURE_RELAXED = 2 };
enum { LEGACY_STREAM = 1, PER_THREAD_STREAM = 2 };  // cuGetProcAddress's flags
#define STREAM_PER_THREAD ((CUstream)2)

// How both CUmemAllocationProp and CUmemPoolProps begin.
typedef struct {
  int type, handle_types, location_type, location;
} CUplacement;

// The functions that are replaced: the exported symbol; the name, first CUDA version and kind of
// default stream for which cuGetProcAddress gives it; and its parameters.
// clang-format off
#define HOOKED(X) \
  X(cuGetProcAddress, cuGetProcAddress, 11030, LEGACY, (const char*, void**, int, uint64_t)) \
  X(cuGetProcAddress_v2, cuGetProcAddress, 12000, LEGACY, (const char*, void**, int, uint64_t, int*)) \
  X(cuInit, cuInit, 2000, LEGACY, (unsigned)) \
  X(cuCtxCreate_v2, cuCtxCreate, 3020, LEGACY, (CUcontext*, unsigned, CUdevice)) \
  X(cuCtxCreate_v3, cuCtxCreate, 11040, LEGACY, (CUcontext*, void*, int, unsigned, CUdevice)) \
  X(cuCtxCreate_v4, cuCtxCreate, 12050, LEGACY, (CUcontext*, void*, unsigned, CUdevice)) \
  X(cuCtxDestroy_v2, cuCtxDestroy, 4000, LEGACY, (CUcontext)) \
  X(cuCtxSetFlags, cuCtxSetFlags, 12010, LEGACY, (unsigned)) \
  X(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, 7000, LEGACY, (CUcontext*, CUdevice)) \
  X(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease, 7000, LEGACY, (CUdevice)) \
  X(cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxRelease, 11000, LEGACY, (CUdevice)) \
  X(cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset, 7000, LEGACY, (CUdevice)) \
  X(cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxReset, 11000, LEGACY, (CUdevice)) \
  X(cuDevicePrimaryCtxSetFlags, cuDevicePrimaryCtxSetFlags, 7000, LEGACY, (CUdevice, unsigned)) \
  X(cuDevicePrimaryCtxSetFlags_v2, cuDevicePrimaryCtxSetFlags, 11000, LEGACY, (CUdevice, unsigned)) \
  X(cuEventCreate, cuEventCreate, 2000, LEGACY, (CUevent*, unsigned)) \
  X(cuDeviceTotalMem_v2, cuDeviceTotalMem, 3020, LEGACY, (size_t*, CUdevice)) \
  X(cuMemGetInfo_v2, cuMemGetInfo, 3020, LEGACY, (size_t*, size_t*)) \
  X(cuMemAlloc_v2, cuMemAlloc, 3020, LEGACY, (CUdeviceptr*, size_t)) \
  X(cuMemAllocPitch_v2, cuMemAllocPitch, 3020, LEGACY, (CUdeviceptr*, size_t*, size_t, size_t, unsigned)) \
  X(cuMemFree_v2, cuMemFree, 3020, LEGACY, (CUdeviceptr)) \
  X(cuMemFreeAsync, cuMemFreeAsync, 11020, LEGACY, (CUdeviceptr, CUstream)) \
  X(cuMemFreeAsync_ptsz, cuMemFreeAsync, 11020, PER_THREAD, (CUdeviceptr, CUstream)) \
  X(cuMemCreate, cuMemCreate, 10020, LEGACY, (CUhandle*, size_t, const CUplacement*, uint64_t)) \
  X(cuMemRelease, cuMemRelease, 10020, LEGACY, (CUhandle)) \
  X(cuMemRetainAllocationHandle, cuMemRetainAllocationHandle, 11000, LEGACY, (CUhandle*, void*)) \
  X(cuMemMap, cuMemMap, 10020, LEGACY, (CUdeviceptr, size_t, size_t, CUhandle, uint64_t)) \
  X(cuMemUnmap, cuMemUnmap, 10020, LEGACY, (CUdeviceptr, size_t)) \
  X(cuMemAllocAsync, cuMemAllocAsync, 11020, LEGACY, (CUdeviceptr*, size_t, CUstream)) \
  X(cuMemAllocAsync_ptsz, cuMemAllocAsync, 11020, PER_THREAD, (CUdeviceptr*, size_t, CUstream)) \
  X(cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync, 11020, LEGACY, (CUdeviceptr*, size_t, CUpool, CUstream)) \
  X(cuMemAllocFromPoolAsync_ptsz, cuMemAllocFromPoolAsync, 11020, PER_THREAD, (CUdeviceptr*, size_t, CUpool, CUstream)) \
  X(cuMemPoolCreate, cuMemPoolCreate, 11020, LEGACY, (CUpool*, const CUplacement*)) \
  X(cuMemPoolDestroy, cuMemPoolDestroy, 11020, LEGACY, (CUpool)) \
  X(cuMemPoolTrimTo, cuMemPoolTrimTo, 11020, LEGACY, (CUpool, size_t)) \
  X(cuCtxSynchronize, cuCtxSynchronize, 2000, LEGACY, (void)) \
  X(cuCtxSynchronize_v2, cuCtxSynchronize, 13000, LEGACY, (CUcontext)) \
  X(cuEventSynchronize, cuEventSynchronize, 2000, LEGACY, (CUevent)) \
  X(cuStreamSynchronize, cuStreamSynchronize, 2000, LEGACY, (CUstream)) \
  X(cuStreamSynchronize_ptsz, cuStreamSynchronize, 7000, PER_THREAD, (CUstream))

// The functions that are only called.
#define CALLED(X) \
  X(cuCtxGetCurrent, (CUcontext*)) \
  X(cuCtxGetDevice, (CUdevice*)) \
  X(cuCtxGetFlags, (unsigned*)) \
  X(cuDeviceGetCount, (int*)) \
  X(cuDeviceGetDefaultMemPool, (CUpool*, CUdevice)) \
  X(cuDeviceGetMemPool, (CUpool*, CUdevice)) \
  X(cuDeviceGetUuid, (unsigned char*, CUdevice)) \
  X(cuDevicePrimaryCtxGetState, (CUdevice, unsigned*, int*)) \
  X(cuMemPoolGetAttribute, (CUpool, int, uint64_t*)) \
  X(cuStreamGetDevice, (CUstream, CUdevice*)) \
  X(cuStreamIsCapturing, (CUstream, int*)) \
  X(cuThreadExchangeStreamCaptureMode, (int*))

#define POINTER(symbol, parameters) CUresult (*symbol) parameters;
#define HOOKED_POINTER(symbol, name, since, stream, parameters) POINTER(symbol, parameters)
#define HOOK(symbol, name, since, stream, parameters) CUresult hook_##symbol parameters;

// The driver's own functions. Those that it is too old for are null, and have no hook.
extern struct driver { HOOKED(HOOKED_POINTER) CALLED(POINTER) } real;
HOOKED(HOOK)
// clang-format on
