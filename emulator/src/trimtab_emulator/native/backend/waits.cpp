#include "waits.h"

#include <c10/util/Exception.h>

#include "flights.h"

namespace emulator {
namespace {

// Decides the kind of a wait, and counts it.
bool begin_wait(int device, bool blocking) {
  bool spins = !blocking && !has_blocking_sync(device);
  card_of(device).counters[kSpinWaits] += spins;
  return spins;
}

void pass_time(Nanoseconds deadline, bool spins) {
  if (!spins) {
    sleep_until(deadline);
  }
  while (now() < deadline) {
  }
}

void learn(const Mark& mark) {
  StateLock lock;
  host_clock().join(mark.clock);
}

}  // namespace

void synchronize(const Mark& mark, bool blocking) {
  use_device(mark.device);
  bool spins = begin_wait(mark.device, blocking);
  // Copies land as late as they can without lengthening the wait, so that a write by another
  // thread in the meantime is still caught.
  pass_time(mark.time - landing_time(mark.clock), spins);
  land_covered(mark.clock);
  pass_time(mark.time, spins);
  use_device(mark.device);  // another thread may have poisoned it
  learn(mark);
}

bool query(const Mark& mark) {
  use_device(mark.device);
  if (now() < mark.time) {
    return false;
  }
  land_covered(mark.clock);
  learn(mark);
  return true;
}

double elapsed_milliseconds(const Mark& start, const Mark& end) {
  TORCH_CHECK(query(start) && query(end),
              "Both events must be completed before calculating elapsed time.");
  check(start.device == end.device ? kSuccess : kInvalidHandle);
  return (end.time - start.time) / 1e6;
}

void stall(int device, Nanoseconds deadline) {
  if (now() < deadline) {
    pass_time(deadline, begin_wait(device, false));
  }
}

}  // namespace emulator
