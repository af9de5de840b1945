// The functions that machine.py calls. It has checked the arguments.
#include "machine.h"

using namespace emulator;

extern "C" {

bool emulator_create(int gpus, int64_t memory, double bandwidth, int64_t context_bytes) {
  return create_machine(gpus, memory, bandwidth, context_bytes);
}

int emulator_gpus() {
  return machine() ? machine()->gpus : -1;
}

int64_t emulator_memory() {
  return machine()->memory;
}

int64_t emulator_counter(int gpu, int counter) {
  return machine()->cards[gpu].counters[counter];
}

void emulator_reset_peak(int gpu) {
  reset_peak(gpu);
}

void emulator_occupy(int gpu, int64_t bytes) {
  machine()->cards[gpu].outside_bytes = bytes;
}

void emulator_set_bandwidth(int gpu, double bandwidth) {
  machine()->cards[gpu].bandwidth = bandwidth;
}

void emulator_set_allocation_latency(int gpu, Nanoseconds latency) {
  machine()->cards[gpu].allocation_latency = latency;
}

void emulator_set_pinning_latency(Nanoseconds latency) {
  machine()->pinning_latency = latency;
}

void emulator_set_latencies(int gpu, Nanoseconds copy, Nanoseconds kernel) {
  machine()->cards[gpu].copy_latency = copy;
  machine()->cards[gpu].kernel_latency = kernel;
}

void emulator_set_registering_rate(double rate) {
  machine()->registering_rate = rate;
}

// Zero stands for the best that the link can do.
bool emulator_set_link(int gpu, unsigned generation, unsigned width, double replays_per_second) {
  Card& card = machine()->cards[gpu];
  Link best = card.best_link;
  if (generation > best.generation || width > best.width) {
    return false;
  }
  card.link = Link{generation ? generation : best.generation, width ? width : best.width};
  card.replays_since = now();
  card.replays_per_second = replays_per_second;
  return true;
}

void emulator_set_throttle(int gpu, uint64_t reasons, double power_share) {
  machine()->cards[gpu].throttle_reasons = reasons;
  machine()->cards[gpu].power_limit = kDefaultPowerLimit * power_share;
}

void emulator_set_spilling(int gpu, bool spills) {
  machine()->cards[gpu].spills = spills;
}

void emulator_set_lost(int gpu, bool lost) {
  machine()->cards[gpu].lost = lost;
}

void emulator_fail_allocations(int gpu, int64_t after, int64_t count) {
  machine()->cards[gpu].allocation_fault.arm(after, count);
}

void emulator_fail_kernels(int gpu, int error, int64_t after, int64_t count) {
  machine()->cards[gpu].kernel_faults[error].arm(after, count);
}

const char* emulator_violations() {
  thread_local std::string log;
  log = violation_log();
  return log.c_str();
}

}  // extern "C"
