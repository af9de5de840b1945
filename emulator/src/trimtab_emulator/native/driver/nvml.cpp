// The part of libnvidia-ml.so.1 that describes cards, their health, their memory and who holds it.
//
// Like the real library, it ignores CUDA_VISIBLE_DEVICES and creates no context.
#include <cstdio>
#include <cstring>

#include "machine.h"

using namespace emulator;

namespace {

// The values of nvmlReturn_t.
enum Result {
  kOk = 0,
  kUninitialized = 1,
  kInvalidArgument = 2,
  kNotSupported = 3,
  kNotFound = 6,
  kInsufficientSize = 7,
  kDriverNotLoaded = 9,
  kGpuIsLost = 15,
  kVersionMismatch = 25,
};

struct Memory {
  uint64_t total, free, used;
};

struct MemoryV2 {
  unsigned version;
  uint64_t total, reserved, free, used;
};

struct ProcessInfo {
  unsigned pid;
  uint64_t used_memory;
  unsigned gpu_instance, compute_instance;
};

struct Utilisation {
  unsigned gpu, memory;
};

struct PciInfo {
  char legacy_bus_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char bus_id[32];
};

std::atomic<int> initialisations;  // NVML counts them, and stays up until as many shutdowns

// A handle is the address of its card.
int index_of(const Card* card) {
  return card - machine()->cards;
}

Result check(const Card* card, const void* output) {
  if (initialisations == 0) {
    return kUninitialized;
  }
  bool known = card >= machine()->cards && card < machine()->cards + machine()->gpus;
  if (!known || !output) {
    return kInvalidArgument;
  }
  return card->lost ? kGpuIsLost : kOk;
}

// `read` is called only if the card can be asked.
template <typename Value, typename Read>
Result answer(const Card* card, Value* output, Read read) {
  Result error = check(card, output);
  if (!error) {
    *output = read();
  }
  return error;
}

Result write_text(const char* text, char* buffer, unsigned size) {
  if (strlen(text) >= size) {
    return kInsufficientSize;
  }
  strcpy(buffer, text);
  return kOk;
}

}  // namespace

extern "C" {

Result nvmlInitWithFlags(unsigned) {
  if (!machine()) {
    return kDriverNotLoaded;
  }
  initialisations++;
  return kOk;
}

Result nvmlInit() {
  return nvmlInitWithFlags(0);
}

Result nvmlInit_v2() {
  return nvmlInitWithFlags(0);
}

Result nvmlShutdown() {
  for (int count = initialisations; count > 0;) {
    if (initialisations.compare_exchange_weak(count, count - 1)) {
      return kOk;
    }
  }
  return kUninitialized;
}

const char* nvmlErrorString(Result result) {
  switch (result) {
    case kOk:
      return "Success";
    case kUninitialized:
      return "Uninitialized";
    case kInvalidArgument:
      return "Invalid Argument";
    case kNotSupported:
      return "Not Supported";
    case kNotFound:
      return "Not Found";
    case kInsufficientSize:
      return "Insufficient Size";
    case kDriverNotLoaded:
      return "Driver Not Loaded";
    case kGpuIsLost:
      return "GPU is lost";
    case kVersionMismatch:
      return "Argument version mismatch";
  }
  return "Unknown Error";
}

Result nvmlSystemGetDriverVersion(char* buffer, unsigned size) {
  return initialisations ? write_text("580.0", buffer, size) : kUninitialized;
}

Result nvmlDeviceGetCount_v2(unsigned* count) {
  if (initialisations == 0) {
    return kUninitialized;
  }
  *count = machine()->gpus;
  return kOk;
}

Result nvmlDeviceGetHandleByIndex_v2(unsigned index, Card** card) {
  if (initialisations == 0) {
    return kUninitialized;
  }
  if (index >= static_cast<unsigned>(machine()->gpus)) {
    return kInvalidArgument;
  }
  *card = &machine()->cards[index];
  return check(*card, card);
}

Result nvmlDeviceGetHandleByUUID(const char* uuid, Card** card) {
  if (initialisations == 0) {
    return kUninitialized;
  }
  for (int gpu = 0; gpu < machine()->gpus; gpu++) {
    if (strcmp(machine()->cards[gpu].uuid, uuid) == 0) {
      *card = &machine()->cards[gpu];
      return check(*card, card);
    }
  }
  return kNotFound;
}

Result nvmlDeviceGetIndex(Card* card, unsigned* index) {
  if (Result error = check(card, index)) {
    return error;
  }
  *index = index_of(card);
  return kOk;
}

Result nvmlDeviceGetName(Card* card, char* buffer, unsigned size) {
  Result error = check(card, buffer);
  return error ? error : write_text(kCardName, buffer, size);
}

Result nvmlDeviceGetUUID(Card* card, char* buffer, unsigned size) {
  Result error = check(card, buffer);
  return error ? error : write_text(card->uuid, buffer, size);
}

Result nvmlDeviceGetMemoryInfo(Card* card, Memory* memory) {
  if (Result error = check(card, memory)) {
    return error;
  }
  uint64_t total = machine()->memory, free = free_bytes(index_of(card));
  *memory = {total, free, total - free};
  return kOk;
}

Result nvmlDeviceGetMemoryInfo_v2(Card* card, MemoryV2* memory) {
  if (Result error = check(card, memory)) {
    return error;
  }
  if (memory->version != (sizeof(MemoryV2) | 2 << 24)) {
    return kVersionMismatch;
  }
  uint64_t total = machine()->memory, free = free_bytes(index_of(card));
  *memory = {memory->version, total, 0, free, total - free};
  return kOk;
}

Result nvmlDeviceGetComputeRunningProcesses_v3(Card* card, unsigned* count, ProcessInfo* infos) {
  if (Result error = check(card, count)) {
    return error;
  }
  std::vector<Holder> found = holders(index_of(card));
  unsigned room = infos ? *count : 0;
  *count = found.size();
  if (found.size() > room) {
    return kInsufficientSize;
  }
  constexpr unsigned kNoMig = 0xffffffff;
  for (Holder holder : found) {
    *infos++ = {unsigned(holder.pid), uint64_t(holder.bytes), kNoMig, kNoMig};
  }
  return kOk;
}

Result nvmlDeviceGetGraphicsRunningProcesses_v3(Card* card, unsigned* count, ProcessInfo*) {
  if (Result error = check(card, count)) {
    return error;
  }
  *count = 0;
  return kOk;
}

// Linux has no driver model. WSL reports that of the Windows under it.
Result nvmlDeviceGetDriverModel(Card* card, unsigned* current, unsigned* pending) {
  if (Result error = check(card, current)) {
    return error;
  }
  if (!card->spills) {
    return kNotSupported;
  }
  constexpr unsigned kWddm = 0;
  *current = *pending = kWddm;
  return kOk;
}

Result nvmlDeviceGetDriverModel_v2(Card* card, unsigned* current, unsigned* pending) {
  return nvmlDeviceGetDriverModel(card, current, pending);
}

Result nvmlDeviceGetUtilizationRates(Card* card, Utilisation* rates) {
  if (Result error = check(card, rates)) {
    return error;
  }
  *rates = {card->utilisation(), 0};
  return kOk;
}

Result nvmlDeviceGetPciInfo_v3(Card* card, PciInfo* info) {
  return answer(card, info, [&] {
    // An unusual domain, so that the address names none of the host's real devices.
    PciInfo made{{}, 0xeeee, unsigned(index_of(card) + 1), 0, 0x10de, 0, {}};
    snprintf(made.legacy_bus_id, sizeof made.legacy_bus_id, "%04X:%02X:00.0", made.domain,
             made.bus & 0xff);
    snprintf(made.bus_id, sizeof made.bus_id, "%08X:%02X:00.0", made.domain, made.bus);
    return made;
  });
}

Result nvmlDeviceGetCurrPcieLinkGeneration(Card* card, unsigned* generation) {
  return answer(card, generation, [&] { return card->link.load().generation; });
}

Result nvmlDeviceGetCurrPcieLinkWidth(Card* card, unsigned* width) {
  return answer(card, width, [&] { return card->link.load().width; });
}

Result nvmlDeviceGetMaxPcieLinkGeneration(Card* card, unsigned* generation) {
  return answer(card, generation, [&] { return card->best_link.generation; });
}

Result nvmlDeviceGetMaxPcieLinkWidth(Card* card, unsigned* width) {
  return answer(card, width, [&] { return card->best_link.width; });
}

Result nvmlDeviceGetPcieReplayCounter(Card* card, unsigned* count) {
  return answer(card, count, [&] {
    return uint64_t(card->replays_per_second * (now() - card->replays_since) / 1e9);
  });
}

// Counter 0 is what the card sends, and 1 what it receives.
Result nvmlDeviceGetPcieThroughput(Card* card, unsigned counter, unsigned* kilobytes_per_second) {
  if (counter > 1) {
    return kInvalidArgument;
  }
  return answer(card, kilobytes_per_second, [&] {
    return uint64_t((counter ? card->copy_in : card->copy_out).watch() * card->bandwidth / 1000);
  });
}

Result nvmlDeviceGetCurrentClocksEventReasons(Card* card, uint64_t* reasons) {
  return answer(card, reasons, [&] { return card->throttle_reasons.load(); });
}

Result nvmlDeviceGetCurrentClocksThrottleReasons(Card* card, uint64_t* reasons) {
  return nvmlDeviceGetCurrentClocksEventReasons(card, reasons);
}

Result nvmlDeviceGetEnforcedPowerLimit(Card* card, unsigned* milliwatts) {
  return answer(card, milliwatts, [&] { return card->power_limit.load(); });
}

Result nvmlDeviceGetPowerManagementDefaultLimit(Card* card, unsigned* milliwatts) {
  return answer(card, milliwatts, [&] { return kDefaultPowerLimit; });
}

}  // extern "C"
