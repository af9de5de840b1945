// Streams, events, copies and the one kernel. Work is done at once, and its time passes later.
#include <cstring>
#include <string_view>

#include "state.h"

namespace emulator::libcuda {
namespace {

// A module's code is never read. Every module has this kernel, which takes one argument: how many
// nanoseconds it runs, in 64 bits.
char kernel_name[] = "keep_busy";

// Decided under the mutex, and carried out without it.
struct Wait {
  int device = 0;
  bool sleeps = false;
  Nanoseconds deadline = 0;

  Status plan(const Context& context, Nanoseconds until) {
    *this = {context.device, (context.flags() & kScheduleMask) == kScheduleBlockingSync, until};
    return kSuccess;
  }

  Status finish(Status error) const {
    if (error) {
      return error;
    }
    card_of(device).counters[kSpinWaits] += !sleeps;
    if (sleeps) {
      sleep_until(deadline);
    }
    while (now() < deadline) {
    }
    return when_ready([] { return shrink_pools(), kSuccess; });
  }
};

Nanoseconds next_start(const Stream& stream) {
  bool is_null = &stream == &stream.context->null_stream;  // it follows all the others
  return std::max(now(), is_null ? stream.context->idle_at : stream.idle_at);
}

void occupy_until(Stream& stream, Nanoseconds end) {
  stream.idle_at = end;
  stream.context->idle_at = std::max(stream.context->idle_at, end);
}

enum Direction { kIn, kOut, kWithin };

Status copy(void* to, const void* from, size_t bytes, Stream* stream, Direction direction) {
  return on_stream(stream, [&](Stream& own) {
    memmove(to, from, bytes);
    if (direction != kWithin) {
      Card& card = card_of(own.context->device);
      CopyEngine& engine = direction == kIn ? card.copy_in : card.copy_out;
      occupy_until(own, engine.book(next_start(own), card.copy_time(bytes)).end);
      card.counters[direction == kIn ? kH2dBytes : kD2hBytes] += bytes;
      card.counters[kCopies]++;
    }
    return kSuccess;
  });
}

}  // namespace

extern "C" {

Status cuStreamCreate(Stream** stream, unsigned) {
  return in_context([&](Context& context) { return give(stream, new Stream{&context}); });
}

Status cuStreamDestroy_v2(Stream* stream) {
  return when_ready([&] {
    return reinterpret_cast<uintptr_t>(stream) > 2 ? (delete stream, kSuccess) : kInvalidHandle;
  });
}

Status cuStreamGetDevice(Stream* stream, int* device) {
  return on_stream(stream, [&](Stream& own) { return give(device, own.context->device); });
}

Status cuStreamQuery(Stream* stream) {
  return on_stream(stream, [](Stream& own) { return now() < own.idle_at ? kNotReady : kSuccess; });
}

Status cuStreamSynchronize(Stream* stream) {
  Wait wait;
  return wait.finish(
      on_stream(stream, [&](Stream& own) { return wait.plan(*own.context, next_start(own)); }));
}

Status cuCtxSynchronize() {
  Wait wait;
  return wait.finish(in_context([&](Context& own) { return wait.plan(own, own.idle_at); }));
}

Status cuCtxSynchronize_v2(Context* context) {
  Wait wait;
  return !context ? cuCtxSynchronize() : wait.finish(when_ready([&] {
    bool is_known = state().contexts.contains(context);
    return is_known ? wait.plan(*context, context->idle_at) : kInvalidContext;
  }));
}

Status cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return on_stream(stream, [&](Stream& own) {
    occupy_until(own, std::max(own.idle_at, event->time));
    return kSuccess;
  });
}

// Unlike CUDA's, it runs in the caller's thread, which sleeps until then.
Status cuStreamAddCallback(Stream* stream, void (*callback)(Stream*, Status, void*), void* data,
                           unsigned) {
  Nanoseconds due;
  Status error = on_stream(stream, [&](Stream& own) { return give(&due, own.idle_at); });
  if (!error) {
    sleep_until(due);
    callback(stream, kSuccess, data);
  }
  return error;
}

Status cuEventCreate(Event** event, unsigned flags) {
  return in_context(
      [&](Context& own) { return give(event, new Event{own.device, bool(flags & 1)}); });
}

Status cuEventDestroy_v2(Event* event) {
  return when_ready([&] { return delete event, kSuccess; });
}

Status cuEventRecord(Event* event, Stream* stream) {
  return on_stream(stream, [&](Stream& own) { return give(&event->time, next_start(own)); });
}

Status cuEventQuery(Event* event) {
  return when_ready([&] { return now() < event->time ? kNotReady : kSuccess; });
}

// As CUDA documents it, only the event's own flag makes this sleep.
Status cuEventSynchronize(Event* event) {
  Wait wait;
  return wait.finish(
      when_ready([&] { return give(&wait, {event->device, event->is_blocking, event->time}); }));
}

Status cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  return when_ready([&] {
    bool is_over = now() >= std::max(start->time, end->time);
    return is_over ? give(milliseconds, (end->time - start->time) / 1e6) : kNotReady;
  });
}

Status cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return copy(to, from, bytes, stream, kIn);
}

Status cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return copy(to, from, bytes, stream, kOut);
}

Status cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return copy(to, from, bytes, stream, kWithin);
}

Status cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes) {
  Status error = copy(to, from, bytes, nullptr, kIn);
  return error ? error : cuStreamSynchronize(nullptr);
}

Status cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes) {
  Status error = copy(to, from, bytes, nullptr, kOut);
  return error ? error : cuStreamSynchronize(nullptr);
}

Status cuMemcpy(void* to, const void* from, size_t bytes) {
  return copy(to, from, bytes, nullptr, kWithin);
}

Status cuModuleLoadData(void** module, const void*) {
  return in_context([&](Context& context) { return give(module, &context); });
}

Status cuModuleUnload(void*) {
  return in_context([](Context&) { return kSuccess; });
}

Status cuModuleGetFunction(void** function, void*, const char* name) {
  return in_context([&](Context&) {
    bool is_there = name && std::string_view(name) == kernel_name;
    return is_there ? give(function, kernel_name) : kSymbolNotFound;
  });
}

Status cuLaunchKernel(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                      unsigned, Stream* stream, Nanoseconds** arguments, void**) {
  return on_stream(stream, [&](Stream& own) {
    if (function != kernel_name || !arguments) {
      return function == kernel_name ? kInvalidValue : kInvalidHandle;
    }
    Nanoseconds start = next_start(own);
    occupy_until(own, start + *arguments[0]);
    card_of(own.context->device).count_kernel({start, own.idle_at});
    return kSuccess;
  });
}

}  // extern "C"
}  // namespace emulator::libcuda
