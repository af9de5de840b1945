#include "machine.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <random>

namespace emulator {
namespace {

constexpr uint64_t kMagic = 0x7472696d74616201 + sizeof(Machine);
constexpr Nanoseconds kSecond = 1'000'000'000;

// Never closed: closing any descriptor of a file drops the process's locks on it.
int machine_file = -1;
int own_slot = -1;

// The mutex is robust, so a process that is killed while holding it does not block the others.
class MachineLock {
 public:
  MachineLock() {
    if (pthread_mutex_lock(&machine()->mutex) == EOWNERDEAD) {
      pthread_mutex_consistent(&machine()->mutex);
    }
  }
  ~MachineLock() { pthread_mutex_unlock(&machine()->mutex); }
};

int open_machine_file() {
  const char* path = getenv("TRIMTAB_EMULATOR");
  return path ? open(path, O_RDWR | O_CLOEXEC) : -1;
}

Machine* map_machine(int file) {
  void* address = mmap(nullptr, sizeof(Machine), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return address == MAP_FAILED ? nullptr : static_cast<Machine*>(address);
}

Machine* attach() {
  machine_file = open_machine_file();
  uint64_t magic = 0;
  if (pread(machine_file, &magic, sizeof magic, 0) != sizeof magic || magic != kMagic) {
    return nullptr;
  }
  pthread_atfork(nullptr, nullptr, [] { own_slot = -1; });
  return map_machine(machine_file);
}

// Each client locks one byte of the file. The kernel drops that lock however the process ends,
// forked children do not inherit it, and a reused pid cannot be mistaken for it.
struct flock slot_lock(int slot) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_start = slot;
  lock.l_len = 1;
  return lock;
}

void forget_dead_clients() {
  for (int slot = 0; slot < kMaxProcesses; slot++) {
    Client& client = machine()->clients[slot];
    if (client.pid == 0 || slot == own_slot) {
      continue;
    }
    struct flock lock = slot_lock(slot);
    if (fcntl(machine_file, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK) {
      client = {};
    }
  }
}

Client* own_client() {
  for (int slot = 0; own_slot < 0 && slot < kMaxProcesses; slot++) {
    struct flock lock = slot_lock(slot);
    if (machine()->clients[slot].pid == 0 && fcntl(machine_file, F_SETLK, &lock) == 0) {
      machine()->clients[slot] = {getpid(), {}, {}};
      own_slot = slot;
    }
  }
  return own_slot < 0 ? nullptr : &machine()->clients[own_slot];
}

int64_t bytes_of_live_clients(int gpu) {
  forget_dead_clients();
  int64_t total = 0;
  for (const Client& client : machine()->clients) {
    total += client.pid ? client.bytes[gpu] : 0;
  }
  return total;
}

// The slowest PCIe link that could carry the rate, so that NVML agrees with what is measured.
Link link_for(double bandwidth) {
  constexpr double kLaneRates[] = {0.25e9, 0.5e9, 0.985e9, 1.969e9, 3.938e9};
  Link link{1, 1};
  while (link.generation < 5 && kLaneRates[link.generation - 1] * link.width < bandwidth) {
    link = link.width < 16 ? Link{1, link.width * 2} : Link{link.generation + 1, 16};
  }
  return link;
}

}  // namespace

Nanoseconds now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

void sleep_until(Nanoseconds deadline) {
  timespec time{deadline / kSecond, deadline % kSecond};
  while (now() < deadline) {
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, nullptr);
  }
}

Span CopyEngine::book(Nanoseconds earliest, Nanoseconds duration) {
  MachineLock lock;
  Nanoseconds present = now();
  count = std::remove_if(bookings, bookings + count, [&](Span b) { return b.end < present; }) -
          bookings;
  if (count == kMaxBookings) {  // give up the last gap
    bookings[count - 2].end = bookings[count - 1].end;
    count--;
  }
  int place = 0;
  for (; place < count && bookings[place].start < earliest + duration; place++) {
    earliest = std::max(earliest, bookings[place].end);
  }
  Span span{earliest, earliest + duration};
  if (place > 0 && bookings[place - 1].end == span.start) {
    bookings[place - 1].end = span.end;
  } else {
    std::copy_backward(bookings + place, bookings + count, bookings + count + 1);
    bookings[place] = span;
    count++;
  }
  return span;
}

double CopyEngine::watch() const {
  constexpr int kLooks = 20;
  int busy = 0;
  for (int look = 0; look < kLooks; look++) {
    sleep_until(now() + kSecond / 1000);
    MachineLock lock;
    Nanoseconds present = now();
    busy += std::any_of(bookings, bookings + count,
                        [&](Span b) { return b.start <= present && present < b.end; });
  }
  return static_cast<double>(busy) / kLooks;
}

void Fault::arm(int64_t after, int64_t times) {
  MachineLock lock;
  skip = after;
  count = times;
}

bool Fault::fires() {
  if (count == 0) {  // the usual case needs no lock
    return false;
  }
  MachineLock lock;
  if (count == 0 || skip-- > 0) {
    return false;
  }
  count--;
  return true;
}

void Card::count_kernel(Span span) {
  recent_kernels[counters[kKernels]++ % kRecentKernels] = span;
}

unsigned Card::utilisation() const {
  constexpr Nanoseconds kWindow = kSecond / 5;
  Nanoseconds present = now(), covered = present - kWindow, busy = 0;
  std::vector<Span> spans;
  for (int64_t i = std::min<int64_t>(counters[kKernels], kRecentKernels); i-- > 0;) {
    Span span = recent_kernels[i];
    if (span.end > covered && span.start < present) {
      spans.push_back({span.start, std::min(span.end, present)});
    }
  }
  std::sort(spans.begin(), spans.end(), [](Span a, Span b) { return a.start < b.start; });
  for (Span span : spans) {
    busy += std::max<Nanoseconds>(0, span.end - std::max(span.start, covered));
    covered = std::max(covered, span.end);
  }
  return (100 * busy + kWindow / 2) / kWindow;
}

Nanoseconds Card::copy_time(int64_t bytes) const {
  return static_cast<Nanoseconds>(bytes / bandwidth * kSecond);
}

bool create_machine(int gpus, int64_t memory, double bandwidth, int64_t context_bytes) {
  int file = open_machine_file();
  Machine* made = ftruncate(file, sizeof(Machine)) == 0 ? map_machine(file) : nullptr;
  close(file);
  if (!made) {
    return false;
  }
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&made->mutex, &attributes);
  made->launcher_pid = getpid();
  made->gpus = gpus;
  made->memory = memory;
  made->context_bytes = context_bytes;
  // Random, so that whatever is keyed by UUID keeps the cards of two launchers apart.
  std::random_device random;
  for (int gpu = 0; gpu < gpus; gpu++) {
    Card& card = made->cards[gpu];
    card.bandwidth = bandwidth;
    card.link = card.best_link = link_for(bandwidth);
    card.power_limit = kDefaultPowerLimit;
    snprintf(card.uuid, sizeof card.uuid, "GPU-%08x-%04x-%04x-%04x-%08x%04x", random(),
             random() & 0xffff, random() & 0xffff, random() & 0xffff, random(), gpu);
  }
  made->magic = kMagic;
  munmap(made, sizeof(Machine));
  return true;
}

Machine* machine() {
  static Machine* attached = attach();
  return attached;
}

std::vector<Holder> holders(int gpu) {
  MachineLock lock;
  int64_t room = std::max<int64_t>(0, machine()->memory - bytes_of_live_clients(gpu));
  std::vector<Holder> found;
  for (const Client& client : machine()->clients) {
    if (client.pid && client.has_context[gpu]) {
      found.push_back({client.pid, client.bytes[gpu]});
    }
  }
  // The outside program cannot take what others hold; it gets that as they let go.
  if (int64_t wanted = machine()->cards[gpu].outside_bytes) {
    found.push_back({machine()->launcher_pid, std::min(wanted, room)});
  }
  return found;
}

int64_t free_bytes(int gpu) {
  int64_t free = machine()->memory;
  for (Holder holder : holders(gpu)) {
    free -= holder.bytes;
  }
  return std::max<int64_t>(0, free);
}

bool reserve(int gpu, int64_t bytes) {
  MachineLock lock;
  Card& card = machine()->cards[gpu];
  int64_t used = bytes_of_live_clients(gpu) + bytes;
  Client* client = own_client();
  bool is_full = bytes > 0 && used + card.outside_bytes > machine()->memory;
  if (!client || (is_full && !card.spills)) {
    return false;
  }
  client->has_context[gpu] = true;
  client->bytes[gpu] += bytes;
  card.counters[kPeakBytes] = std::max<int64_t>(card.counters[kPeakBytes], used);
  return true;
}

void release(int gpu, int64_t bytes) {
  MachineLock lock;
  if (own_slot >= 0) {
    machine()->clients[own_slot].bytes[gpu] -= bytes;
  }
}

void reset_peak(int gpu) {
  MachineLock lock;
  machine()->cards[gpu].counters[kPeakBytes] = bytes_of_live_clients(gpu);
}

void report_violation(const std::string& message) {
  std::string line = message + " (pid " + std::to_string(getpid()) + ")\n";
  MachineLock lock;
  off_t end = sizeof(Machine) + machine()->log_bytes;
  if (pwrite(machine_file, line.data(), line.size(), end) != static_cast<ssize_t>(line.size())) {
    // A race that goes unreported would let a broken program pass.
    fprintf(stderr, "trimtab-emulate: cannot record this violation: %s", line.c_str());
    abort();
  }
  machine()->log_bytes += line.size();
}

std::string violation_log() {
  MachineLock lock;
  std::string log(machine()->log_bytes, '\0');
  log.resize(std::max<ssize_t>(0, pread(machine_file, log.data(), log.size(), sizeof(Machine))));
  return log;
}

}  // namespace emulator
