#include "flights.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>

namespace emulator {
namespace {

// Bounds the memory of a program that never waits. Past it, the oldest copy lands early.
constexpr size_t kMaxFlights = 4096;
constexpr char kUnwritten = '\xff';

struct Flight {
  Step step;
  char* host;
  size_t size;
  uint64_t source_hash = 0;      // of an upload
  std::unique_ptr<char[]> data;  // of a download
  Nanoseconds landing_time = 0;
  // Two threads may wait for one copy, and neither may go on before it has landed.
  std::once_flag landing;
  std::atomic<bool> landed = false;
};

using Flights = std::deque<std::shared_ptr<Flight>>;
Flights& flights = *new Flights;

// Not a strong hash, but every round is a bijection, so a change to one word always shows.
// Independent lanes let it run at the speed of memory.
uint64_t hash_bytes(const char* bytes, size_t size) {
  auto mix = [](uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9e3779b97f4a7c15;
    return state ^ (state >> 32);
  };
  uint64_t lanes[4] = {}, words[4];
  for (; size >= sizeof words; bytes += sizeof words, size -= sizeof words) {
    memcpy(words, bytes, sizeof words);
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
      lanes[i] = mix(lanes[i], words[i]);
    }
  }
  uint64_t hash = 0;
  for (uint64_t lane : lanes) {
    hash = mix(hash, lane);
  }
  for (size_t i = 0; i < size; i++) {
    hash = mix(hash, bytes[i]);
  }
  return hash;
}

void land(Flight& flight) {
  if (is_poisoned(flight.step.stream->device)) {  // the copy died with its context
    flight.landed = true;
    return;
  }
  bool intact;
  if (flight.data) {
    intact = *flight.host == kUnwritten && !memcmp(flight.host, flight.host + 1, flight.size - 1);
    memcpy(flight.host, flight.data.get(), flight.size);
  } else {
    intact = hash_bytes(flight.host, flight.size) == flight.source_hash;
  }
  if (!intact) {
    report_violation(std::string("pinned memory overwritten: the host wrote to the ") +
                     (flight.data ? "destination" : "source") + " of a copy on " +
                     flight.step.stream->name() + " without waiting for it");
  }
  flight.landed = true;
}

template <typename Predicate>
void land_if(Predicate wanted) {
  if (in_bad_fork()) {  // the copies are the parent's, and may have been half landed
    return;
  }
  std::vector<std::shared_ptr<Flight>> chosen;
  {
    StateLock lock;
    for (const auto& flight : flights) {
      if (wanted(*flight)) {
        chosen.push_back(flight);
      }
    }
  }
  if (chosen.empty()) {
    return;
  }
  for (const auto& flight : chosen) {
    std::call_once(flight->landing, land, *flight);
  }
  StateLock lock;
  std::erase_if(flights, [](const auto& flight) { return flight->landed.load(); });
}

void take_off(std::shared_ptr<Flight> flight) {
  std::shared_ptr<Flight> oldest;
  {
    StateLock lock;
    flights.push_back(std::move(flight));
    if (flights.size() > kMaxFlights) {
      oldest = flights.front();
    }
  }
  if (oldest) {
    land_if([&](const Flight& other) { return &other == oldest.get(); });
  }
}

}  // namespace

void start_upload(Step step, char* host, size_t size) {
  Nanoseconds start = now();
  std::shared_ptr<Flight> flight(new Flight{step, host, size});
  flight->source_hash = hash_bytes(host, size);
  flight->landing_time = now() - start;
  take_off(std::move(flight));
}

void start_download(Step step, char* host, const char* device, size_t size) {
  Nanoseconds start = now();
  std::shared_ptr<Flight> flight(new Flight{step, host, size});
  flight->data.reset(new char[size]);
  memcpy(flight->data.get(), device, size);
  memset(host, kUnwritten, size);
  flight->landing_time = now() - start;
  take_off(std::move(flight));
}

void land_overlapping(const char* host, size_t size, bool uploads_too) {
  land_if([&](const Flight& flight) {
    return (uploads_too || flight.data) && flight.host < host + size &&
           host < flight.host + flight.size;
  });
}

void land_covered(const Clock& clock) {
  land_if([&](const Flight& flight) { return clock.covers(flight.step); });
}

Nanoseconds landing_time(const Clock& clock) {
  StateLock lock;
  Nanoseconds total = 0;
  for (const auto& flight : flights) {
    total += clock.covers(flight->step) ? flight->landing_time : 0;
  }
  return total;
}

}  // namespace emulator
