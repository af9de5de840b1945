// The job's account: memory that its launcher and all its processes share.
//
// `card` is an index among the job's cards. But for `account_wait`, callers hold the process's
// lock.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MOST_CARDS = 64, MOST_FAILED = 64, UUID_SIZE = 48 };

// `_Header` in account.py has the same layout. All sizes are for one card.
extern struct header {
  char token[32];
  char ask_path[4096];  // the file that asks the launcher to reserve a card
  char uuids[MOST_CARDS][UUID_SIZE];
  uint64_t total;          // to report as the card's size; 0 for the true one
  uint64_t context_guess;  // for where NVML does not tell
  _Atomic uint64_t limit;  // 0 for none
  // The rest is written by the job's processes.
  _Atomic uint64_t peak;
  _Atomic uint64_t failed_at;  // the limit when an allocation last failed
  _Atomic uint64_t has_waited;
  _Atomic uint64_t failed_count;
  _Atomic uint64_t failed[MOST_FAILED];  // pids of processes that have not recovered from that
}* account;

// Sets `account`, and takes a slot in it for this process. False if there is none.
bool account_open(void);
// Returns once the job has a reservation, if it started without one and has to ask.
void account_wait(void);

// `held` is what this process has, and `pending` what it is asking the driver for.
void account_set(int card, size_t held, size_t pending);
// The same, but only if the job stays within its limit.
bool account_try(int card, size_t held, size_t pending);
// What the job's live processes have and are asking for.
size_t account_used(int card);
void account_note_peak(int card);
// Tells the launcher whether this process lacks memory that it has asked for.
void account_note_failure(bool has_failed);
