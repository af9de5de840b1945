// How the host waits for a device. Call these without the StateLock.
#pragma once

#include "streams.h"

namespace emulator {

// Waits for the mark, after which the host knows that everything before it is over. It spins, as
// CUDA does, unless `blocking` or the device's blocking-sync flag is set.
void synchronize(const Mark& mark, bool blocking = false);

// Whether the mark has been reached. If so, the host knows as much as after a wait.
bool query(const Mark& mark);

// Throws unless both marks have been reached, on one device.
double elapsed_milliseconds(const Mark& start, const Mark& end);

// A wait inside the driver, as in cudaFree. It takes time, but programs may not count on it for
// ordering, so it hides no race.
void stall(int device, Nanoseconds deadline);

}  // namespace emulator
