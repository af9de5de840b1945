// The books of one device's caching allocator: segments from the driver, cut into blocks.
//
// It follows PyTorch's: a pool per stream, small and large blocks apart, best fit, and a segment
// goes back only when all of it is free. But without --realistic, a segment is exactly as large
// as the request that caused it, so that tiny cards work. The bytes are ordinary host allocations.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <map>
#include <set>

#include "libcuda_client.h"
#include "races.h"

namespace emulator {

struct Block {
  enum State { kAllocated, kAwaitingStreams, kFree };

  Stream* stream;  // the one it was allocated on, and may be reused on
  int64_t size;
  bool small;
  bool expandable;  // so that it can go back to the driver without the rest of its segment
  State state = kAllocated;
  int64_t requested = 0;
  Block *previous = nullptr, *next = nullptr;  // neighbours in the segment
  c10::DataPtr bytes = {};  // kept while cached, to spare the next owner the page faults
  History history = {};
  std::set<const Stream*> recorded_streams = {};
  Clock last_uses = {};  // by earlier owners, and possibly still running
};

// Whether new segments are expandable. Use it under the StateLock.
bool& segments_are_expandable();

// Use it under the StateLock.
class Cache {
 public:
  // Both return null if they cannot.
  Block* take_cached(Stream& stream, int64_t requested);
  Block* take_from_driver(Stream& stream, int64_t requested);
  void free(Block* block);

  bool holds_free_blocks() const { return !free_blocks_.empty() || !awaiting_.empty(); }
  void release_free_blocks();

  static int64_t round_size(int64_t requested);
  static int64_t segment_size(int64_t requested);
  int64_t allowed_bytes(int device) const { return fraction * total_memory(device); }

  double fraction = 1;
  c10::CachingDeviceAllocator::DeviceStats stats;

 private:
  using Key = std::tuple<const Stream*, bool, int64_t, Block*>;
  static Key key_of(Block* block) { return {block->stream, block->small, block->size, block}; }

  Block* last_expandable(Stream& stream, bool small);
  void split(Block* block, int64_t size);
  void absorb_next(Block* block);
  Block* hand_out(Block* block, int64_t requested);
  void collect_awaiting();
  void make_reusable(Block* block);
  void insert_free(Block* block);
  void remove_free(Block* block);

  std::set<Key> free_blocks_;
  std::set<Block*> ends_;  // the last block of each run of expandable ones
  std::multimap<Nanoseconds, Block*> awaiting_;  // by when their recorded streams let go
};

}  // namespace emulator
