// What this process has on the job's cards.
#pragma once

#include <pthread.h>

#include "account.h"
#include "driver.h"
#include "table.h"

struct card {
  bool is_known;
  int index;       // among the job's cards, or -1
  size_t counted;  // allocations and pools
  size_t pending;  // admitted, and being asked of the driver
  size_t unseen;   // the rest of what NVML reports: contexts, code, arrays and rounding
  int freeing;     // calls that are giving memory back just now
  int contexts;
  CUcontext primary;
  int64_t measure_due;
};

// A forked child starts again from zeros, since it has none of its parent's memory on a card.
extern struct process {
  // It guards the rest, and is never held during a call that waits for the GPU.
  pthread_mutex_t lock;
  struct card cards[MOST_CARDS];  // by CUdevice
  struct table allocations, contexts, pools, handles;
  atomic_bool has_pools;
  // It keeps `handles` and `mappings` in step with the driver, and comes before `lock`.
  pthread_mutex_t mapping_lock;
  struct table mappings;
  bool has_failed;
  size_t failed_bytes;
} self;

// Joins the job's account on first use. If it gives false, `self` must be left alone.
bool is_accounted(void);
// Null for a card that is not the job's.
struct card* card_of(CUdevice device);
struct card* current_card(void);
struct card* card_at(const CUplacement* placement);

// Call it before using a card, without the lock. It may wait for the job's reservation.
void prepare(void);
void lock(void);
void unlock(void);

// The rest are called with the lock.

// Sets aside `bytes` for a call to the driver. With 0, it asks if the job is within its limit.
bool admit(struct card* card, size_t bytes);
// After that call: the bytes that were set aside, and those that the driver took.
void settle(struct card* card, size_t admitted, size_t taken);
void give_back(struct card* card, size_t bytes);
// Brings `unseen` up to date.
void measure(struct card* card);
void measure_if_due(struct card* card);
// Records what a program is about to be told of its request for `bytes`, and returns that.
CUresult conclude(struct card* card, size_t bytes, CUresult result);

// From pools.c. The second first has the pools give back what they do not use.
void recount_pools(void);
void trim_pools(struct card* card);
