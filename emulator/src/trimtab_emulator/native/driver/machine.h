// The emulated machine: one file, mapped by every process under one launcher.
//
// The file holds a Machine, followed by the log of violations. Nothing here knows about PyTorch.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace emulator {

constexpr int kMaxGpus = 16;
constexpr int kMaxProcesses = 1024;
constexpr char kCardName[] = "Emulated GPU";
constexpr unsigned kDefaultPowerLimit = 250'000;

// CLOCK_MONOTONIC, which all processes share.
using Nanoseconds = int64_t;
Nanoseconds now();
void sleep_until(Nanoseconds deadline);

struct Span {
  Nanoseconds start, end;
};

// Moves bytes in one direction, one copy at a time.
struct CopyEngine {
  static constexpr int kMaxBookings = 256;

  // Takes the first gap that is long enough, so that a copy whose stream is still busy does not
  // hold up a later one that is ready.
  Span book(Nanoseconds earliest, Nanoseconds duration);
  // The share of the next 20 ms in which it moves bytes. The call takes that long.
  double watch() const;

  int count;
  Span bookings[kMaxBookings];  // sorted and disjoint
};

// Lets `skip` operations pass, then fails `count` of them.
struct Fault {
  void arm(int64_t after, int64_t times);
  bool fires();

  int64_t skip;
  std::atomic<int64_t> count;
};

// These two are in the order of KERNEL_ERRORS and COUNTERS in machine.py.
enum KernelError {
  kCublas,
  kCudnn,
  kIllegalAddress,
  kConfiguration,
  kNotImplemented,
  kKernelErrorCount
};
enum Counter {
  kKernels,
  kH2dBytes,
  kD2hBytes,
  kPeakBytes,
  kOoms,
  kSpinWaits,
  kAllocations,
  kCopies,
  kCounterCount
};

struct Link {
  unsigned generation, width;
};

struct Card {
  static constexpr int kRecentKernels = 1 << 16;

  void count_kernel(Span span);
  // The percentage of the last 200 ms in which some kernel was running.
  unsigned utilisation() const;
  Nanoseconds copy_time(int64_t bytes) const;

  char uuid[48];
  std::atomic<double> bandwidth;  // bytes per second, in each direction
  std::atomic<Nanoseconds> allocation_latency, copy_latency, kernel_latency;
  std::atomic<int64_t> outside_bytes;
  std::atomic<bool> spills;  // as under WDDM, it grants more memory than it has
  std::atomic<int64_t> counters[kCounterCount];
  // What NVML says of the card's health. None of it changes the card's speed.
  Link best_link;
  std::atomic<Link> link;
  std::atomic<double> replays_per_second;
  std::atomic<Nanoseconds> replays_since;
  std::atomic<uint64_t> throttle_reasons;
  std::atomic<unsigned> power_limit;  // in milliwatts
  std::atomic<bool> lost;
  Fault allocation_fault;
  Fault kernel_faults[kKernelErrorCount];
  CopyEngine copy_in, copy_out;
  Span recent_kernels[kRecentKernels];  // a ring, indexed by the count of kernels
};

// A process that has a context on some card.
struct Client {
  int pid;  // 0 when the slot is vacant
  bool has_context[kMaxGpus];
  int64_t bytes[kMaxGpus];
};

struct Machine {
  uint64_t magic;
  pthread_mutex_t mutex;  // guards whatever is neither atomic nor fixed at creation
  int launcher_pid;
  int gpus;
  int64_t memory;
  int64_t context_bytes;
  int64_t log_bytes;
  std::atomic<Nanoseconds> pinning_latency;
  std::atomic<double> registering_rate;  // bytes per second, or 0 if it takes no time
  Client clients[kMaxProcesses];
  Card cards[kMaxGpus];
};

// Lays out a new machine in the empty file that TRIMTAB_EMULATOR names.
bool create_machine(int gpus, int64_t memory, double bandwidth, int64_t context_bytes);
// The machine that TRIMTAB_EMULATOR names, or null if there is none.
Machine* machine();

struct Holder {
  int pid;
  int64_t bytes;
};

// Below, `gpu` is a card's index in the machine, whatever CUDA_VISIBLE_DEVICES says.

// Live processes with a context on the card, and the outside program if it holds anything.
std::vector<Holder> holders(int gpu);
int64_t free_bytes(int gpu);
// Charges this process, and lists it on the card from then on. False if the card lacks the room.
bool reserve(int gpu, int64_t bytes);
void release(int gpu, int64_t bytes);
void reset_peak(int gpu);

void report_violation(const std::string& message);
std::string violation_log();

}  // namespace emulator
