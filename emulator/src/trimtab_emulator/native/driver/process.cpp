#include "process.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <sstream>
#include <string_view>

namespace emulator {
namespace {

struct Context {
  std::atomic<bool> open, poisoned;
  std::atomic<unsigned> flags;
};

Context contexts[kMaxGpus];
bool bad_fork = false;

// The card that one entry of CUDA_VISIBLE_DEVICES names, or -1.
int parse_entry(const std::string& entry) {
  if (entry.starts_with("GPU-")) {
    int found = -1, matches = 0;
    for (int gpu = 0; gpu < machine()->gpus; gpu++) {
      if (std::string_view(machine()->cards[gpu].uuid).starts_with(entry)) {
        found = gpu;
        matches++;
      }
    }
    return matches == 1 ? found : -1;
  }
  char* end;
  long index = strtol(entry.c_str(), &end, 10);
  return end != entry.c_str() && index >= 0 && index < machine()->gpus ? index : -1;
}

// As in CUDA, the list ends before the first invalid entry, and a repeated card empties it.
std::vector<int> read_visible_gpus() {
  std::vector<int> gpus;
  if (!machine()) {
    return gpus;
  }
  const char* setting = getenv("CUDA_VISIBLE_DEVICES");
  if (!setting) {
    for (int gpu = 0; gpu < machine()->gpus; gpu++) {
      gpus.push_back(gpu);
    }
    return gpus;
  }
  std::istringstream entries(setting);
  for (std::string entry; std::getline(entries, entry, ',');) {
    int gpu = parse_entry(entry);
    if (gpu < 0) {
      break;
    }
    if (std::count(gpus.begin(), gpus.end(), gpu)) {
      return {};
    }
    gpus.push_back(gpu);
  }
  return gpus;
}

const std::vector<int>& visible_gpus() {
  static const auto& gpus = *new std::vector<int>(read_visible_gpus());
  return gpus;
}

}  // namespace

int device_count() {
  return visible_gpus().size();
}

int gpu_of(int device) {
  return visible_gpus()[device];
}

Card& card_of(int device) {
  return machine()->cards[gpu_of(device)];
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

void mark_initialised() {
  [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] { bad_fork = true; });
}

bool in_bad_fork() {
  return bad_fork;
}

Status open_context(int device) {
  if (bad_fork) {
    return kInitializationError;
  }
  if (device < 0 || device >= device_count()) {
    return device_count() ? kInvalidDevice : kNoDevice;
  }
  Context& context = contexts[device];
  if (!context.open) {
    mark_initialised();
    static std::mutex opening;
    std::lock_guard lock(opening);
    if (!context.open && !reserve(gpu_of(device), machine()->context_bytes)) {
      card_of(device).counters[kOoms]++;
      return kOutOfMemory;
    }
    context.open = true;
  }
  return context.poisoned ? kIllegalAccess : kSuccess;
}

void close_context(int device) {
  if (contexts[device].open.exchange(false)) {
    release(gpu_of(device), machine()->context_bytes);
  }
}

bool has_context(int device) {
  return device >= 0 && device < kMaxGpus && contexts[device].open;
}

void poison(int device) {
  contexts[device].poisoned = true;
}

bool is_poisoned(int device) {
  return contexts[device].poisoned;
}

bool are_valid_flags(unsigned flags) {
  unsigned schedule = flags & kScheduleMask;
  return flags <= 0xff && !(schedule & (schedule - 1));
}

std::atomic<unsigned>& primary_flags(int device) {
  return contexts[device].flags;
}

bool has_blocking_sync(int device) {
  return (contexts[device].flags & kScheduleMask) == kScheduleBlockingSync;
}

// The one call of libcudart that is emulated. Like the real one, it creates the context.
extern "C" int cudaSetDeviceFlags(unsigned flags) {
  if (!are_valid_flags(flags)) {
    return kInvalidValue;
  }
  Status status = open_context(current_device());
  if (status == kSuccess) {
    contexts[current_device()].flags = flags;
  }
  return status;
}

// A caller clears a failure of the call above with this. Here no failure lingers.
extern "C" int cudaGetLastError() {
  return kSuccess;
}

}  // namespace emulator
