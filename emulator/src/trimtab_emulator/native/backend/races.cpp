#include "races.h"

#include <algorithm>

namespace emulator {
namespace {

// Bounds the memory of a program that never waits, at the price of forgetting its oldest accesses.
constexpr size_t kMaxAccessesPerStream = 4096;

int64_t end_of(const Region& region) {
  int64_t end = region.offset + region.length;
  for (auto [count, stride] : region.repeats) {
    end += (count - 1) * stride;
  }
  return end;
}

std::vector<int64_t> sorted_starts(const Region& region) {
  std::vector<int64_t> starts{region.offset};
  for (auto [count, stride] : region.repeats) {
    size_t before = starts.size();
    for (size_t i = 0; i < before * (count - 1); i++) {
      starts.push_back(starts[i] + stride);
    }
  }
  std::sort(starts.begin(), starts.end());
  return starts;
}

std::string describe(const Access& access) {
  return std::string(access.operation) + " on " + access.step.stream->name();
}

}  // namespace

bool Region::overlaps(const Region& other) const {
  if (end_of(*this) <= other.offset || end_of(other) <= offset) {
    return false;
  }
  // The slow, exact test. Only unordered accesses to interleaved or racing slices get this far.
  std::vector<int64_t> ours = sorted_starts(*this), theirs = sorted_starts(other);
  for (size_t i = 0, j = 0; i < ours.size() && j < theirs.size();) {
    if (ours[i] + length <= theirs[j]) {
      i++;
    } else if (theirs[j] + other.length <= ours[i]) {
      j++;
    } else {
      return true;
    }
  }
  return false;
}

const Access* History::find_conflict(const Access& access) const {
  for (const auto& accesses : by_stream_) {
    for (auto earlier = accesses.rbegin();
         earlier != accesses.rend() && !access.step.stream->follows(earlier->step); ++earlier) {
      if ((access.writes || earlier->writes) && access.region.overlaps(earlier->region)) {
        return &*earlier;
      }
    }
  }
  return nullptr;
}

void History::check_and_add(Access access) {
  if (const Access* earlier = find_conflict(access)) {
    report_violation("missing wait: " + describe(access) + (access.writes ? " writes" : " reads") +
                     " memory that " + describe(*earlier) + " may still be " +
                     (earlier->writes ? "writing" : "reading"));
  }
  add(std::move(access));
}

void History::add(Access access) {
  auto own = std::find_if(by_stream_.begin(), by_stream_.end(), [&](const auto& accesses) {
    return accesses.back().step.stream == access.step.stream;
  });
  auto& accesses = own == by_stream_.end() ? by_stream_.emplace_back() : *own;
  while (!accesses.empty() &&
         (accesses.size() >= kMaxAccessesPerStream || host_clock().covers(accesses.front().step))) {
    accesses.pop_front();
  }
  // Whatever would conflict with these conflicts with the new access too.
  while (!accesses.empty() && accesses.back().region == access.region &&
         (access.writes || !accesses.back().writes)) {
    accesses.pop_back();
  }
  accesses.push_back(std::move(access));
}

std::vector<const Access*> History::unfinished() const {
  std::vector<const Access*> found;
  for (const auto& accesses : by_stream_) {
    if (!host_clock().covers(accesses.back().step)) {
      found.push_back(&accesses.back());
    }
  }
  return found;
}

}  // namespace emulator
