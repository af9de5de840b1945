#include "process.h"

#include <string.h>
#include <time.h>
#include <unistd.h>

#include "nvml.h"

// NVML is asked this seldom, and takes at most one part in so many of the time.
enum { MEASURE_NS = 1000 * 1000 * 1000, MEASURE_SHARE = 200 };

struct process self;

bool is_accounted(void) {
  static _Atomic pid_t joining, joined;
  pid_t pid = getpid();
  if (joined != pid && atomic_exchange(&joining, pid) != pid) {
    memset(&self, 0, sizeof self);  // Locks too: a thread of the parent may have held them.
    account_open();
    joined = pid;
  }
  while (joined != pid) {
    nanosleep(&(struct timespec){.tv_nsec = 100 * 1000}, NULL);
  }
  return account;
}

void lock(void) {
  pthread_mutex_lock(&self.lock);
}

void unlock(void) {
  pthread_mutex_unlock(&self.lock);
}

void prepare(void) {
  account_wait();
  nvml_load();
}

static int index_of(const unsigned char uuid[16]) {
  char text[UUID_SIZE] = "GPU", *end = text + 3;
  for (int i = 0; i < 16; i++) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) {
      *end++ = '-';
    }
    *end++ = "0123456789abcdef"[uuid[i] >> 4];
    *end++ = "0123456789abcdef"[uuid[i] & 15];
  }
  for (int index = 0; index < MOST_CARDS; index++) {
    if (strcmp(account->uuids[index], text) == 0) {
      return index;
    }
  }
  return -1;
}

struct card* card_of(CUdevice device) {
  if (device < 0 || device >= MOST_CARDS || !is_accounted()) {
    return NULL;
  }
  struct card* card = &self.cards[device];
  unsigned char uuid[16];
  lock();
  if (!card->is_known && real.cuDeviceGetUuid(uuid, device) == CUDA_SUCCESS) {
    card->index = index_of(uuid);
    card->is_known = true;
  }
  bool is_ours = card->is_known && card->index >= 0;
  unlock();
  return is_ours ? card : NULL;
}

struct card* current_card(void) {
  CUdevice device;
  return real.cuCtxGetDevice(&device) == CUDA_SUCCESS ? card_of(device) : NULL;
}

struct card* card_at(const CUplacement* placement) {
  bool is_on_card = placement && placement->type == ALLOCATION_PINNED &&
                    placement->location_type == LOCATION_DEVICE;
  return is_on_card ? card_of(placement->location) : NULL;
}

static void publish(struct card* card) {
  account_set(card->index, card->counted + card->unseen, card->pending);
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000 * 1000 * 1000 + time.tv_nsec;
}

void measure(struct card* card) {
  if (card->pending || card->freeing) {
    card->measure_due = 0;  // NVML may or may not include what other threads are changing.
    return;
  }
  int64_t began = now();
  size_t own;
  recount_pools();
  if (nvml_own_bytes(account->uuids[card->index], &own)) {
    card->unseen = own > card->counted ? own - card->counted : 0;
  } else {
    card->unseen = account->context_guess * (card->contexts ? card->contexts : card->counted > 0);
  }
  publish(card);
  int64_t pause = MEASURE_SHARE * (now() - began);
  card->measure_due = began + (pause > MEASURE_NS ? pause : MEASURE_NS);
}

void measure_if_due(struct card* card) {
  if (now() >= card->measure_due) {
    measure(card);
  }
}

static bool try_for(struct card* card, size_t bytes) {
  return account_try(card->index, card->counted + card->unseen, card->pending + bytes);
}

bool admit(struct card* card, size_t bytes) {
  if (bytes > (size_t)1 << 52) {  // No card has that much, and sums of such sizes could overflow.
    return false;
  }
  measure_if_due(card);
  if (!try_for(card, bytes)) {
    trim_pools(card);  // The driver would too, on a full card.
    measure(card);
    if (!try_for(card, bytes)) {
      if (bytes) {  // Otherwise the caller is about to give back what went over.
        account_note_peak(card->index);
      }
      return false;
    }
  }
  card->pending += bytes;
  return true;
}

void settle(struct card* card, size_t admitted, size_t taken) {
  card->pending -= admitted;
  card->counted += taken;
  publish(card);
}

void give_back(struct card* card, size_t bytes) {
  card->counted -= bytes;
  publish(card);
}

CUresult conclude(struct card* card, size_t bytes, CUresult result) {
  if (result == CUDA_SUCCESS) {
    account_note_peak(card->index);
  }
  // Pools answer a failure by freeing their caches and asking again. That is no lack of memory.
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    self.failed_bytes = bytes;
    account_note_failure(self.has_failed = true);
  } else if (result == CUDA_SUCCESS && self.has_failed && bytes >= self.failed_bytes) {
    account_note_failure(self.has_failed = false);
  }
  return result;
}
