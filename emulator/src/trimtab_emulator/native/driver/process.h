// What the CUDA runtime keeps for one process: visible devices, contexts and flags.
//
// A `device` is an index among the visible cards, as in "cuda:1". A `gpu` is an index in the
// machine.
#pragma once

#include "machine.h"

namespace emulator {

// The values of cudaError_t, which for these are also those of CUresult.
enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInitializationError = 3,
  kInvalidConfiguration = 9,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kSymbolNotFound = 500,
  kNotReady = 600,
  kIllegalAccess = 700,
  kAlreadyRegistered = 712,
  kNotRegistered = 713,
  kUnsupported = 801,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
};

// The first call reads CUDA_VISIBLE_DEVICES, and later changes to it are ignored.
int device_count();
int gpu_of(int device);
Card& card_of(int device);
int& current_device();  // of the calling thread

// After this, a forked child cannot use CUDA.
void mark_initialised();
bool in_bad_fork();

// Creates the context on first use. Otherwise returns why the device cannot be used.
Status open_context(int device);
void close_context(int device);
bool has_context(int device);
// Makes every later open_context fail, for the life of the process.
void poison(int device);
bool is_poisoned(int device);

// A context's flags, of which the low three bits say how it waits.
constexpr unsigned kScheduleMask = 7, kScheduleBlockingSync = 4;
bool are_valid_flags(unsigned flags);
std::atomic<unsigned>& primary_flags(int device);
bool has_blocking_sync(int device);

}  // namespace emulator
