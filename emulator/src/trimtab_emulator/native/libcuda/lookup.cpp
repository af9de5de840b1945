// Versions and names: cuGetProcAddress, other versions of the same functions, and error texts.
#include <dlfcn.h>

#include <string>

#include "state.h"

namespace emulator::libcuda {
namespace {

constexpr int kVersion = 13000;

// The CUDA version from which a name means each of its later symbols, as in cudaTypedefs.h.
const auto& kLaterSymbols = *new std::map<std::string, std::map<int, int>>{
    {"cuCtxCreate", {{3020, 2}, {11040, 3}, {12050, 4}}},
    {"cuCtxGetDevice", {{13000, 2}}},
    {"cuCtxSynchronize", {{13000, 2}}},
    {"cuDeviceGetUuid", {{11040, 2}}},
    {"cuDevicePrimaryCtxRelease", {{11000, 2}}},
    {"cuDevicePrimaryCtxReset", {{11000, 2}}},
    {"cuDevicePrimaryCtxSetFlags", {{11000, 2}}},
    {"cuEventElapsedTime", {{12080, 2}}},
    {"cuGetProcAddress", {{12000, 2}}},
};

// The other names have at most a second symbol, from the move to 64-bit addresses.
std::string symbol_for(const std::string& name, int version, bool has_second) {
  int number = has_second && version >= 3020 ? 2 : 1;
  if (kLaterSymbols.contains(name)) {
    auto next = kLaterSymbols.at(name).upper_bound(version);
    number = next == kLaterSymbols.at(name).begin() ? 1 : (--next)->second;
  }
  return number == 1 ? name : name + "_v" + std::to_string(number);
}

void* own_function(const std::string& symbol) {
  static void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* found = dlsym(library, symbol.c_str());
  dlerror();  // or the program would take it for its own
  return found;
}

struct ErrorText {
  const char *name, *text;
};

const auto& kErrors = *new std::map<int, ErrorText>{
    {kSuccess, {"CUDA_SUCCESS", "no error"}},
    {kInvalidValue, {"CUDA_ERROR_INVALID_VALUE", "invalid argument"}},
    {kOutOfMemory, {"CUDA_ERROR_OUT_OF_MEMORY", "out of memory"}},
    {kInitializationError, {"CUDA_ERROR_NOT_INITIALIZED", "initialization error"}},
    {kNoDevice, {"CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"}},
    {kInvalidDevice, {"CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"}},
    {kInvalidContext, {"CUDA_ERROR_INVALID_CONTEXT", "invalid device context"}},
    {kInvalidHandle, {"CUDA_ERROR_INVALID_HANDLE", "invalid resource handle"}},
    {kSymbolNotFound, {"CUDA_ERROR_NOT_FOUND", "named symbol not found"}},
    {kNotReady, {"CUDA_ERROR_NOT_READY", "device not ready"}},
    {kIllegalAccess, {"CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal memory access was encountered"}},
    {kUnsupported, {"CUDA_ERROR_NOT_SUPPORTED", "operation not supported"}},
    {kCaptureUnsupported,
     {"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", "operation not permitted when stream is capturing"}},
    {kCaptureInvalidated,
     {"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
      "operation failed due to a previous error during capture"}},
};

}  // namespace

extern "C" {

Status cuDriverGetVersion(int* version) {
  return give(version, kVersion);
}

Status cuGetErrorName(int error, const char** name) {
  return kErrors.contains(error) ? give(name, kErrors.at(error).name) : kInvalidValue;
}

Status cuGetErrorString(int error, const char** text) {
  return kErrors.contains(error) ? give(text, kErrors.at(error).text) : kInvalidValue;
}

Status cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags,
                           int* missing) {
  constexpr uint64_t kPerThreadStream = 2;
  if (!name || !function || version > kVersion) {
    return kInvalidValue;
  }
  std::string symbol = symbol_for(name, version, own_function(name + std::string("_v2")));
  void* per_thread = flags & kPerThreadStream ? own_function(symbol + "_ptsz") : nullptr;
  *function = per_thread ? per_thread : own_function(symbol);
  give(missing, !*function);
  return kSuccess;
}

Status cuGetProcAddress(const char* name, void** function, int version, uint64_t flags) {
  Status error = cuGetProcAddress_v2(name, function, version, flags, nullptr);
  return error || *function ? error : kSymbolNotFound;
}

// Each has an address of its own, as in the real driver.
#define SAME_AS(symbol, first, parameters, arguments) \
  Status first parameters;                            \
  Status symbol parameters {                          \
    return first arguments;                           \
  }
SAME_AS(cuDeviceGetUuid_v2, cuDeviceGetUuid, (unsigned char* a, int b), (a, b))
SAME_AS(cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxRelease, (int a), (a))
SAME_AS(cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxReset, (int a), (a))
SAME_AS(cuDevicePrimaryCtxSetFlags_v2, cuDevicePrimaryCtxSetFlags, (int a, unsigned b), (a, b))
SAME_AS(cuEventElapsedTime_v2, cuEventElapsedTime, (float* a, Event* b, Event* c), (a, b, c))
SAME_AS(cuMemAllocAsync_ptsz, cuMemAllocAsync, (char** a, size_t b, Stream* c), (a, b, c))
SAME_AS(cuMemAllocFromPoolAsync_ptsz, cuMemAllocFromPoolAsync,
        (char** a, size_t b, Pool* c, Stream* d), (a, b, c, d))
SAME_AS(cuMemFreeAsync_ptsz, cuMemFreeAsync, (char* a, Stream* b), (a, b))
SAME_AS(cuStreamSynchronize_ptsz, cuStreamSynchronize, (Stream * a), (a))

// GCC's OpenACC refuses a driver that lacks any of these, though it needs them only to run code.
#define UNSUPPORTED(symbol) \
  Status symbol() {         \
    return kUnsupported;    \
  }
UNSUPPORTED(cuFuncGetAttribute)
UNSUPPORTED(cuLinkAddData)
UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkCreate)
UNSUPPORTED(cuLinkDestroy)
UNSUPPORTED(cuModuleGetGlobal_v2)
UNSUPPORTED(cuModuleLoad)

}  // extern "C"
}  // namespace emulator::libcuda
