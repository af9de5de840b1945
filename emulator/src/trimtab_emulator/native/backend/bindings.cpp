// The functions that backend.py calls through ctypes, which spares the build Python's headers.
#include <ATen/Context.h>

#include "allocator.h"
#include "generator.h"
#include "kernels.h"
#include "pinned.h"
#include "waits.h"
#include "workspaces.h"

using namespace emulator;

namespace {

thread_local std::string last_error;

// Exceptions cannot cross ctypes. Returns 0, a CUDA error code, -2 if the allocator ran out, or -1.
template <typename Action>
int guarded(Action action) {
  try {
    action();
    return 0;
  } catch (const c10::AcceleratorError& error) {
    last_error = error.what_without_backtrace();
    return error.get_error_code();
  } catch (const c10::OutOfMemoryError& error) {
    last_error = error.what_without_backtrace();
    return -2;
  } catch (const c10::Error& error) {
    last_error = error.what_without_backtrace();
    return -1;
  }
}

}  // namespace

extern "C" {

const char* backend_last_error() {
  return last_error.c_str();
}

const char* backend_describe(Status status) {
  return describe(status);
}

void backend_init() {
  at::globalContext().lazyInitDevice(c10::kCUDA);
}

int backend_device_count() {
  mark_initialised();
  return device_count();
}

bool backend_in_bad_fork() {
  return in_bad_fork();
}

bool backend_has_context(int device) {
  return has_context(device);
}

const char* backend_name() {
  return kCardName;
}

const char* backend_uuid(int device) {
  return card_of(device).uuid;
}

int64_t backend_total_memory(int device) {
  return total_memory(device);
}

int backend_get_device() {
  return current_device();
}

int backend_set_device(int device, bool make_context) {
  return guarded([&] {
    check(device >= 0 && device < device_count() ? kSuccess : kInvalidDevice);
    if (make_context && !has_context(device)) {
      use_device(device);
    }
    current_device() = device;
  });
}

int backend_sleep(int64_t cycles) {
  return guarded([&] { sleep_kernel(cycles); });
}

int backend_use_cublas(int* handle) {
  return guarded([&] { *handle = use_cublas(); });
}

void backend_clear_workspaces() {
  clear_workspaces();
}

int backend_synchronize_device() {
  return guarded([] { synchronize(mark_device(current_device())); });
}

int backend_synchronize_stream(int device, int id) {
  return guarded([&] { synchronize(mark_stream(stream_of(device, id))); });
}

int backend_synchronize_event(const void* event, bool blocking) {
  return guarded([&] { synchronize(mark_of(event), blocking); });
}

int backend_elapsed_time(const void* start, const void* end, double* milliseconds) {
  return guarded([&] { *milliseconds = elapsed_milliseconds(mark_of(start), mark_of(end)); });
}

int backend_empty_cache() {
  return guarded([] { device_allocator()->emptyCache(); });
}

void backend_set_expandable_segments(bool expandable) {
  StateLock lock;
  segments_are_expandable() = expandable;
}

int backend_set_memory_fraction(double fraction, int device) {
  return guarded([&] {
    use_device(device);
    StateLock lock;
    cache_of(device).fraction = fraction;
  });
}

int backend_get_memory_fraction(int device, double* fraction) {
  return guarded([&] {
    StateLock lock;
    *fraction = cache_of(device).fraction;
  });
}

void backend_set_default_generator(int device, c10::GeneratorImpl* generator) {
  default_generator(device) =
      at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

void backend_empty_pinned_cache() {
  empty_pinned_cache();
}

Status backend_host_register(char* address, size_t size) {
  return register_host_memory(address, size);
}

Status backend_host_unregister(char* address) {
  return unregister_host_memory(address);
}

void backend_stop_checking_frees() {
  stop_checking_frees();
}

}  // extern "C"
