#include "state.h"

#include <c10/util/Exception.h>

#include <cstdio>
#include <cstdlib>

namespace emulator {
namespace {

std::mutex state_mutex;

// A forked child still frees the tensors it inherited, so it must find the lock open.
[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] { state_mutex.lock(); }, [] { state_mutex.unlock(); }, [] { state_mutex.unlock(); });

}  // namespace

StateLock::StateLock() : guard_(state_mutex) {}

bool is_realistic() {
  static const bool realistic = getenv("TRIMTAB_EMULATOR_REALISTIC");
  return realistic;
}

std::string error_text(const std::string& kind, std::string usual) {
  const char* text = getenv(("TRIMTAB_EMULATOR_ERROR_" + kind).c_str());
  return text ? text : usual;
}

void record_event_in_destructor(int device) {
  if (is_realistic() && is_poisoned(device)) {
    fputs("terminate called: memory that another stream had used was freed on a broken card\n",
          stderr);
    abort();
  }
}

const char* describe(Status status) {
  switch (status) {
    case kSuccess:
      return "no error";
    case kInvalidValue:
      return "invalid argument";
    case kOutOfMemory:
      return "out of memory";
    case kInitializationError:
      return "initialization error";
    case kInvalidConfiguration:
      return "invalid configuration argument";
    case kNoDevice:
      return "no CUDA-capable device is detected";
    case kInvalidDevice:
      return "invalid device ordinal";
    case kInvalidHandle:
      return "invalid resource handle";
    case kIllegalAccess:
      return "an illegal memory access was encountered";
    case kAlreadyRegistered:
      return "part or all of the requested memory range is already mapped";
    case kNotRegistered:
      return "pointer does not correspond to a registered memory region";
    default:
      return "unrecognized error code";
  }
}

void check(Status status) {
  if (status == kSuccess) {
    return;
  }
  TORCH_CHECK(!in_bad_fork(),
              "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
              "you must use the 'spawn' start method");
  std::string text = std::string("CUDA error: ") + describe(status);
  if (status == kInvalidConfiguration || status == kIllegalAccess) {
    text = error_text(status == kIllegalAccess ? "illegal_address" : "configuration", text);
  }
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, status, text);
}

}  // namespace emulator
