// What the driver API keeps for one process. A device address is the host address of its bytes.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "api.h"

namespace emulator::libcuda {

struct Stream {
  Context* context;
  Nanoseconds idle_at = 0;
};

struct Context {
  unsigned flags() const { return is_primary ? primary_flags(device).load() : own_flags; }

  int device = 0;
  bool is_primary = false, is_active = false;
  int references = 0;
  unsigned own_flags = 0;
  Stream null_stream{this};
  Nanoseconds idle_at = 0;  // of all its streams
};

struct Event {
  int device;
  bool is_blocking;
  Nanoseconds time = 0;
};

struct Pool {
  int device;
  uint64_t threshold = 0, reserved = 0, used = 0;
  bool is_destroyed = false;
};

struct Allocation {
  size_t bytes;
  Context* context;  // null if it is from a pool
  Pool* pool;
};

// Never destroyed, since programs call the driver from their own destructors.
struct State {
  std::recursive_mutex mutex;  // guards the rest, and the objects above; never wait with it
  bool is_initialised = false;
  Context primaries[kMaxGpus];
  std::set<Context*> contexts;
  std::map<char*, Allocation> allocations;
  std::set<Pool*> pools;
  std::map<Stream*, bool> captures;  // and whether each has been invalidated
};
State& state();

// Each runs `body` under the mutex, or returns why the call cannot be made.
Status when_ready(auto body) {
  if (in_bad_fork()) {  // before the mutex, which a thread of the parent may have held
    return kInitializationError;
  }
  std::lock_guard lock(state().mutex);
  return state().is_initialised ? body() : kInitializationError;
}

Status on_device(int device, auto body) {
  return when_ready(
      [&] { return device >= 0 && device < device_count() ? body() : kInvalidDevice; });
}

Context* current_context();

Status in_context(auto body) {
  return when_ready([&] {
    Context* context = current_context();
    return context && context->is_active ? body(*context) : kInvalidContext;
  });
}

// The null stream, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD are all one.
Status on_stream(Stream* stream, auto body) {
  if (reinterpret_cast<uintptr_t>(stream) > 2) {
    return when_ready([&] { return body(*stream); });
  }
  return in_context([&](Context& context) { return body(context.null_stream); });
}

template <typename Value>
Status give(Value* output, std::type_identity_t<Value> value) {
  if (output) {
    *output = value;
  }
  return output ? kSuccess : kInvalidValue;
}

// For a call that is unsafe while a graph is captured: it fails then, and invalidates the capture.
Status check_captures();
// Takes memory on a card, with the faults and counters of an allocation.
bool charge(int device, size_t bytes);
void free_allocations_of(const Context& context);
// What a wait does to pools: each shrinks to its threshold.
void shrink_pools();
void return_to_pool(Pool& pool, size_t bytes);
// Null if the host has no room.
char* add_allocation(Allocation allocation);

}  // namespace emulator::libcuda
