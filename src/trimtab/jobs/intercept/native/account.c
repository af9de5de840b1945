// Each process keeps its own figures in a slot, and locks one byte of the file to show that it is
// alive. The kernel drops that lock however the process ends, and a forked child does not inherit
// it. So a killed process's share comes back with no help, and a reused pid misleads nobody.
#include "account.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "symbols.h"

enum { FILE_SIZE = 2 << 20, SLOT_COUNT = 1024 };
// Whoever locks this byte may admit an allocation, or take or clear a slot.
enum { GUARD = SLOT_COUNT };

struct slot {
  _Atomic uint64_t held[MOST_CARDS], pending[MOST_CARDS];
};

static struct file {
  struct header header;
  _Atomic int slots_used;
  struct slot slots[SLOT_COUNT];
}* file;
_Static_assert(sizeof(struct file) <= FILE_SIZE, "account.py makes a file of this size");

struct header* account;
static int descriptor, own_slot, own_failure;

static bool lock_byte(int command, short type, int byte) {
  struct flock lock = {.l_type = type, .l_start = byte, .l_len = 1};
  int result;
  while ((result = fcntl(descriptor, command, &lock)) != 0 && errno == EINTR) {
  }
  return result == 0;
}

static void guard(void) {
  lock_byte(F_SETLKW, F_WRLCK, GUARD);
}

static void unguard(void) {
  lock_byte(F_SETLK, F_UNLCK, GUARD);
}

static bool is_dead(int slot) {
  struct flock lock = {.l_type = F_WRLCK, .l_start = slot, .l_len = 1};
  return slot != own_slot && fcntl(descriptor, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

// The setting is "TOKEN:PATH". On another node, the path may lead to some other file.
static bool map_file(const char* setting) {
  const char* colon = strchr(setting, ':');
  struct stat status;
  if (!colon || stat(colon + 1, &status) != 0 || !S_ISREG(status.st_mode) ||
      status.st_size != FILE_SIZE || (descriptor = open(colon + 1, O_RDWR | O_CLOEXEC)) < 0) {
    return false;
  }
  file = mmap(NULL, FILE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (file != MAP_FAILED && memcmp(file->header.token, setting, sizeof file->header.token) == 0) {
    return true;
  }
  if (file != MAP_FAILED) {
    munmap(file, FILE_SIZE);
  }
  close(descriptor);
  return false;
}

static bool take_slot(void) {
  guard();
  for (own_slot = 0; own_slot < SLOT_COUNT && !lock_byte(F_SETLK, F_WRLCK, own_slot); own_slot++) {
  }
  if (own_slot < SLOT_COUNT) {
    memset(&file->slots[own_slot], 0, sizeof(struct slot));
    file->slots_used = own_slot < file->slots_used ? file->slots_used : own_slot + 1;
  }
  unguard();
  return own_slot < SLOT_COUNT;
}

bool account_open(void) {
  static const char warning[] =
      "trimtab: this process cannot join its job's account, so its GPU memory is not limited\n";
  const char* setting = program_getenv("TRIMTAB_INTERCEPT");
  account = NULL;
  own_failure = -1;
  if (setting && strlen(setting) > sizeof account->token && map_file(setting) && take_slot()) {
    account = &file->header;
  } else if (write(STDERR_FILENO, warning, sizeof warning - 1) < 0) {
    // There is nobody else to tell.
  }
  return account;
}

void account_wait(void) {
  // trimtab's library removes the variable, since it leases memory for itself.
  const char* given = account->limit ? NULL : program_getenv("TRIMTAB_GPU_LIMIT");
  while (given && strcmp(given, "ask") == 0 && !account->limit) {
    account->has_waited = true;
    int asking = open(account->ask_path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (asking >= 0) {
      close(asking);
    }
    nanosleep(&(struct timespec){.tv_nsec = 50 * 1000 * 1000}, NULL);
    given = program_getenv("TRIMTAB_GPU_LIMIT");
  }
}

static size_t sum(int card, bool with_pending) {
  size_t total = 0;
  for (int i = 0; i < file->slots_used; i++) {
    // In this order, bytes that are moving from pending to held are never missed.
    total += with_pending ? file->slots[i].pending[card] : 0;
    total += file->slots[i].held[card];
  }
  return total;
}

// It costs a system call for each process, so it is done only when the answer depends on it.
static void clear_dead(int card) {
  for (int i = 0; i < file->slots_used; i++) {
    struct slot* slot = &file->slots[i];
    if ((slot->held[card] || slot->pending[card]) && is_dead(i)) {
      slot->held[card] = slot->pending[card] = 0;
    }
  }
}

static void store(int card, size_t held, size_t pending) {
  file->slots[own_slot].held[card] = held;
  file->slots[own_slot].pending[card] = pending;
}

void account_set(int card, size_t held, size_t pending) {
  // Others must not see the same bytes as both held and pending, and refuse what would fit.
  bool is_moving = held != file->slots[own_slot].held[card] &&
                   pending != file->slots[own_slot].pending[card] && file->slots_used > 1;
  if (is_moving) {
    guard();
  }
  store(card, held, pending);
  if (is_moving) {
    unguard();
  }
}

static bool fits(int card, size_t wanted) {
  struct slot* own = &file->slots[own_slot];
  size_t limit = account->limit, others = sum(card, true) - own->held[card] - own->pending[card];
  return !limit || others + wanted <= limit;
}

bool account_try(int card, size_t held, size_t pending) {
  guard();
  bool is_admitted = fits(card, held + pending);
  if (!is_admitted) {
    clear_dead(card);
    is_admitted = fits(card, held + pending);
  }
  if (is_admitted) {
    store(card, held, pending);
  }
  unguard();
  return is_admitted;
}

size_t account_used(int card) {
  guard();
  clear_dead(card);
  size_t used = sum(card, true);
  unguard();
  return used;
}

void account_note_peak(int card) {
  if (sum(card, false) > account->peak) {
    guard();
    clear_dead(card);
    size_t held = sum(card, false);
    account->peak = held > account->peak ? held : account->peak;
    unguard();
  }
}

void account_note_failure(bool has_failed) {
  if (has_failed) {
    own_failure = own_failure < 0 ? (int)(account->failed_count++ % MOST_FAILED) : own_failure;
    account->failed_at = account->limit;
  }
  if (own_failure >= 0) {
    account->failed[own_failure] = has_failed ? getpid() : 0;
  }
}
