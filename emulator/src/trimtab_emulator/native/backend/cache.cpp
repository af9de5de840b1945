#include "cache.h"

#include <cstdlib>

namespace emulator {
namespace {

using c10::CachingAllocator::StatArray;
using c10::CachingAllocator::StatType;

constexpr int64_t kGranule = 512;
constexpr int64_t kLargestSmallBlock = 1 << 20;
// PyTorch's segments: a page for small blocks, ten for those under half that, else whole pages.
constexpr int64_t kPage = 2 << 20, kMediumSegment = 10 * kPage;

void tally(StatArray& stats, const Block* block, int64_t change) {
  for (StatType type :
       {StatType::AGGREGATE, block->small ? StatType::SMALL_POOL : StatType::LARGE_POOL}) {
    auto& stat = stats[static_cast<size_t>(type)];
    change >= 0 ? stat.increase(change) : stat.decrease(-change);
  }
}

bool is_split(const Block* block) {
  return block->previous || block->next;
}

int64_t free_bytes_in(const Block* block) {
  return block && block->state == Block::kFree ? block->size : 0;
}

bool is_stuck(const Block* block) {
  return is_split(block) && !block->expandable;
}

}  // namespace

bool& segments_are_expandable() {
  static bool expandable = [] {
    const char* setting = getenv("PYTORCH_CUDA_ALLOC_CONF");
    setting = setting ? setting : getenv("PYTORCH_ALLOC_CONF");
    std::string text = setting ? setting : "";
    std::erase(text, ' ');
    return text.find("expandable_segments:True") != std::string::npos;
  }();
  return expandable;
}

void Cache::absorb_next(Block* block) {
  Block* next = block->next;
  block->size += next->size;
  block->last_uses.join(next->last_uses);
  block->bytes.clear();
  block->next = next->next;
  if (block->next) {
    block->next->previous = block;
  }
  if (ends_.erase(next)) {
    ends_.insert(block);
  }
  delete next;
}

int64_t Cache::round_size(int64_t requested) {
  return (requested + kGranule - 1) / kGranule * kGranule;
}

int64_t Cache::segment_size(int64_t requested) {
  int64_t size = round_size(requested);
  if (!is_realistic()) {
    return size;
  }
  bool is_medium = size > kLargestSmallBlock && size < kMediumSegment / 2;
  return is_medium ? kMediumSegment : (size + kPage - 1) / kPage * kPage;
}

Block* Cache::take_cached(Stream& stream, int64_t requested) {
  collect_awaiting();
  int64_t size = round_size(requested);
  bool small = size <= kLargestSmallBlock;
  auto best = free_blocks_.lower_bound({&stream, small, size, nullptr});
  Block* block = best == free_blocks_.end() ? nullptr : std::get<Block*>(*best);
  if (!block || block->stream != &stream || block->small != small) {
    return nullptr;
  }
  remove_free(block);
  split(block, size);
  if (block->requested != requested) {
    block->bytes.clear();
  }
  return hand_out(block, requested);
}

Block* Cache::take_from_driver(Stream& stream, int64_t requested) {
  bool small = requested <= kLargestSmallBlock;
  Block* last = segments_are_expandable() ? last_expandable(stream, small) : nullptr;
  int64_t size = segment_size(requested);
  if (last && !is_realistic()) {
    size -= free_bytes_in(last);
  }
  bool is_over_cap =
      fraction < 1 && stats.reserved_bytes[0].current + size > allowed_bytes(stream.device);
  if (is_over_cap || !take_memory(stream.device, size)) {
    return nullptr;
  }
  auto* block = new Block{&stream, size, small, segments_are_expandable()};
  tally(stats.segment, block, last ? 0 : 1);
  tally(stats.reserved_bytes, block, size);
  stats.num_device_alloc++;
  card_of(stream.device).counters[kAllocations]++;
  if (block->expandable) {
    ends_.erase(last);
    ends_.insert(block);
  }
  if (last) {
    last->next = block;
    block->previous = last;
    if (last->state == Block::kFree) {
      remove_free(last);
      absorb_next(last);
      block = last;
    }
  }
  split(block, round_size(requested));
  return hand_out(block, requested);
}

// The block after which an expandable segment would best grow: the biggest free one at an end.
Block* Cache::last_expandable(Stream& stream, bool small) {
  Block* best = nullptr;
  for (Block* block : ends_) {
    bool suits = block->stream == &stream && block->small == small;
    if (suits && (!best || free_bytes_in(block) > free_bytes_in(best))) {
      best = block;
    }
  }
  return best;
}

void Cache::split(Block* block, int64_t size) {
  // A rest that is too small for the large pool stays with the block, and counts as allocated.
  bool keeps_rest = is_realistic() && !block->small && !block->expandable;
  if (block->size - size <= (keeps_rest ? kLargestSmallBlock : 0)) {
    return;
  }
  auto* rest = new Block{block->stream, block->size - size, block->small, block->expandable};
  rest->last_uses = block->last_uses;
  rest->previous = block;
  rest->next = block->next;
  if (rest->next) {
    rest->next->previous = rest;
  }
  block->next = rest;
  block->size = size;
  if (ends_.erase(block)) {
    ends_.insert(rest);
  }
  insert_free(rest);
}

Block* Cache::hand_out(Block* block, int64_t requested) {
  block->state = Block::kAllocated;
  block->requested = requested;
  // Reuse is safe on the block's own stream. Any other must first wait for the earlier owners.
  for (Step step : block->last_uses.steps()) {
    if (!host_clock().covers(step)) {
      block->history.add({step, {0, requested}, true, "work on a freed tensor"});
    }
  }
  block->last_uses = {};
  tally(stats.allocation, block, 1);
  tally(stats.allocated_bytes, block, block->size);
  tally(stats.active, block, 1);
  tally(stats.active_bytes, block, block->size);
  tally(stats.requested_bytes, block, requested);
  return block;
}

void Cache::free(Block* block) {
  tally(stats.allocation, block, -1);
  tally(stats.allocated_bytes, block, -block->size);
  for (const Access* access : block->history.unfinished()) {
    // Uses on recorded streams are over before any reuse.
    if (!block->recorded_streams.contains(access->step.stream)) {
      block->last_uses.add(access->step);
    }
  }
  Nanoseconds reusable_at = 0;
  for (const Stream* stream : block->recorded_streams) {
    reusable_at = std::max(reusable_at, stream->idle_at);
  }
  block->history.clear();
  block->recorded_streams.clear();
  if (reusable_at > 0 && reusable_at > now()) {
    block->state = Block::kAwaitingStreams;
    awaiting_.emplace(reusable_at, block);
  } else {
    make_reusable(block);
  }
}

void Cache::collect_awaiting() {
  while (!awaiting_.empty() && awaiting_.begin()->first <= now()) {
    make_reusable(awaiting_.extract(awaiting_.begin()).mapped());
  }
}

void Cache::make_reusable(Block* block) {
  tally(stats.active, block, -1);
  tally(stats.active_bytes, block, -block->size);
  tally(stats.requested_bytes, block, -block->requested);
  if (block->next && block->next->state == Block::kFree) {
    remove_free(block->next);
    absorb_next(block);
  }
  if (block->previous && block->previous->state == Block::kFree) {
    block = block->previous;
    remove_free(block);
    absorb_next(block);
  }
  insert_free(block);
}

void Cache::insert_free(Block* block) {
  block->state = Block::kFree;
  free_blocks_.insert(key_of(block));
  if (is_stuck(block)) {
    tally(stats.inactive_split, block, 1);
    tally(stats.inactive_split_bytes, block, block->size);
  }
}

void Cache::remove_free(Block* block) {
  free_blocks_.erase(key_of(block));
  if (is_stuck(block)) {
    tally(stats.inactive_split, block, -1);
    tally(stats.inactive_split_bytes, block, -block->size);
  }
}

void Cache::release_free_blocks() {
  collect_awaiting();
  for (auto entry = free_blocks_.begin(); entry != free_blocks_.end();) {
    Block* block = std::get<Block*>(*entry++);
    if (is_stuck(block)) {
      continue;
    }
    remove_free(block);
    // Whatever is left on either side goes on as a segment of its own.
    ends_.erase(block);
    if (block->previous) {
      block->previous->next = nullptr;
      ends_.insert(block->previous);
    }
    if (block->next) {
      block->next->previous = nullptr;
    }
    tally(stats.segment, block, (block->previous != nullptr) + (block->next != nullptr) - 1);
    tally(stats.reserved_bytes, block, -block->size);
    stats.num_device_free++;
    return_memory(block->stream->device, block->size);
    delete block;
  }
}

}  // namespace emulator
