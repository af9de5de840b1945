#include "streams.h"

#include <c10/util/Exception.h>

#include <algorithm>

namespace emulator {

bool Clock::covers(Step step) const {
  return std::any_of(steps_.begin(), steps_.end(), [&](Step known) {
    return known.stream == step.stream && known.tick >= step.tick;
  });
}

void Clock::add(Step step) {
  for (Step& known : steps_) {
    if (known.stream == step.stream) {
      known.tick = std::max(known.tick, step.tick);
      return;
    }
  }
  steps_.push_back(step);
}

void Clock::join(const Clock& other) {
  for (Step step : other.steps_) {
    add(step);
  }
}

Step Stream::next_step() {
  Step step{this, ++ticks};
  clock.add(step);
  return step;
}

Span Stream::occupy(Nanoseconds submitted, Nanoseconds duration) {
  Nanoseconds start = std::max(idle_at, submitted);
  idle_at = start + duration;
  return {start, idle_at};
}

Mark Stream::mark() const {
  return {device, clock, std::max(idle_at, now())};
}

void Stream::wait_for(const Mark& mark) {
  clock.join(mark.clock);
  idle_at = std::max(idle_at, mark.time);
}

bool Stream::follows(Step step) const {
  return step.stream == this || clock.covers(step) || host_clock().covers(step) ||
         is_poisoned(step.stream->device);  // nothing runs there any more
}

std::string Stream::name() const {
  std::string which = id ? "stream " + std::to_string(id) : "the default stream";
  return which + " of cuda:" + std::to_string(device);
}

Stream& stream_of(int device, int id) {
  // Never destroyed, like all state here: other threads may free tensors while the process exits.
  static Stream* streams = [] {
    auto* all = new Stream[kMaxGpus * kStreamsPerDevice];
    for (int i = 0; i < kMaxGpus * kStreamsPerDevice; i++) {
      all[i].device = i / kStreamsPerDevice;
      all[i].id = i % kStreamsPerDevice;
    }
    return all;
  }();
  TORCH_CHECK(device >= 0 && device < kMaxGpus && id >= 0 && id < kStreamsPerDevice,
              "Unrecognized stream ", id, " on device ", device);
  return streams[device * kStreamsPerDevice + id];
}

int& current_stream_id(int device) {
  thread_local int ids[kMaxGpus];
  check(device >= 0 && device < device_count() ? kSuccess : kInvalidDevice);
  return ids[device];
}

Stream& current_stream(int device) {
  return stream_of(device, current_stream_id(device));
}

int next_pooled_stream_id(int device, bool high_priority) {
  static std::atomic<unsigned> handed_out[kMaxGpus][2];
  return 1 + high_priority * kPoolSize + handed_out[device][high_priority]++ % kPoolSize;
}

Clock& host_clock() {
  static Clock& clock = *new Clock;
  return clock;
}

Mark mark_stream(const Stream& stream) {
  StateLock lock;
  return stream.mark();
}

Mark mark_of(const void* event) {
  StateLock lock;
  return *static_cast<const Mark*>(event);
}

Mark mark_device(int device) {
  StateLock lock;
  Mark mark{device, {}, 0};
  for (int id = 0; id < kStreamsPerDevice; id++) {
    const Stream& stream = stream_of(device, id);
    mark.clock.join(stream.clock);
    mark.time = std::max(mark.time, stream.idle_at);
  }
  return mark;
}

}  // namespace emulator
