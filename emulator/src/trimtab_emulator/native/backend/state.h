// The lock and the error checks that the whole PyTorch back end shares.
#pragma once

#include <mutex>

#include "libcuda_client.h"

namespace emulator {

// Guards streams, histories, caches and copies in flight. Never wait, and never copy or drop a
// Tensor or Storage, while holding it: that can take the GIL, whose holder may be waiting here.
class StateLock {
 public:
  StateLock();

 private:
  std::lock_guard<std::mutex> guard_;
};

// Whether the launcher was given --realistic.
bool is_realistic();
// What the card that is being imitated says for that kind of error.
std::string error_text(const std::string& kind, std::string usual);
// PyTorch records an event as it frees memory that another stream has used. On a broken card that
// throws inside a destructor, which ends the process.
void record_event_in_destructor(int device);

const char* describe(Status status);
// Throws what PyTorch throws when a CUDA call fails.
void check(Status status);

// Call before any work on a device: creates the context, or throws if it is unusable.
inline void use_device(int device) {
  check(retain_context(device));
}

}  // namespace emulator
