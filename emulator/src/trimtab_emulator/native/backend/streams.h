// Streams. Work runs at once on the calling thread; a stream only keeps two accounts of it.
//
//   - When it would have finished, in wall-clock time. Waits and queries follow this.
//   - What is certain to come before what, as a vector clock. Race reports follow this alone, so
//     they do not depend on luck with timing.
#pragma once

#include "state.h"

namespace emulator {

constexpr int kPoolSize = 32;  // PyTorch hands out this many streams per priority, in rotation
constexpr int kStreamsPerDevice = 1 + 2 * kPoolSize;  // the default stream has id 0

struct Stream;

// The `tick`th piece of work on a stream.
struct Step {
  const Stream* stream;
  uint64_t tick;
};

// The latest step of each stream that is known to be over.
class Clock {
 public:
  bool covers(Step step) const;
  void add(Step step);
  void join(const Clock& other);
  const std::vector<Step>& steps() const { return steps_; }

 private:
  std::vector<Step> steps_;  // few streams are ever in use, so this is short
};

// A point in a stream: what an event records.
struct Mark {
  int device = 0;
  Clock clock;
  Nanoseconds time = 0;
};

// Apart from `running`, use a stream only under the StateLock.
struct Stream {
  Step next_step();
  // Queues `duration` of work that was submitted at `submitted`.
  Span occupy(Nanoseconds submitted, Nanoseconds duration);
  Mark mark() const;
  void wait_for(const Mark& mark);
  // Whether work queued here from now on is certain to come after `step`.
  bool follows(Step step) const;
  std::string name() const;

  int device = 0, id = 0;
  uint64_t ticks = 0;
  Clock clock;
  Nanoseconds idle_at = 0;
  std::mutex running;  // keeps threads that share the stream from computing at the same time
};

Stream& stream_of(int device, int id);
int& current_stream_id(int device);  // of the calling thread
Stream& current_stream(int device);
int next_pooled_stream_id(int device, bool high_priority);

// What the host has seen finish. Threads synchronise in ways that cannot be seen from here, so
// what one has seen counts for all. Use it under the StateLock.
Clock& host_clock();

// These take the StateLock.
Mark mark_stream(const Stream& stream);
Mark mark_device(int device);
Mark mark_of(const void* event);  // an event is a Mark, made when it is first recorded

}  // namespace emulator
