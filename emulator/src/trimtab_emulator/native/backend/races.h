// Finds uses of the same bytes, on two streams, that nothing puts in order.
#pragma once

#include <list>

#include "streams.h"

namespace emulator {

// The bytes of one allocation that a tensor covers: `length` bytes at `offset`, repeated.
struct Region {
  struct Repeat {
    int64_t count, stride;
    bool operator==(const Repeat&) const = default;
  };

  bool overlaps(const Region& other) const;
  bool operator==(const Region&) const = default;

  int64_t offset, length;
  std::vector<Repeat> repeats = {};
};

struct Access {
  Step step;
  Region region;
  bool writes;
  const char* operation;  // must outlive the access
};

// The uses of one allocation that the host has not seen finish. Use it under the StateLock.
class History {
 public:
  // Reports a violation if the access conflicts with an earlier one that it does not follow.
  void check_and_add(Access access);
  void add(Access access);
  // The last unfinished access of each stream.
  std::vector<const Access*> unfinished() const;
  void clear() { by_stream_.clear(); }

 private:
  const Access* find_conflict(const Access& access) const;

  std::vector<std::list<Access>> by_stream_;  // each oldest first, and never empty
};

}  // namespace emulator
