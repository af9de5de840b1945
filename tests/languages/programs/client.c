// Uses CUDA's driver API as its arguments say, and prints a line for each: client WAY STEP...
//
// WAY is how it finds the driver's functions: `dlsym`, as GCC's OpenACC does; or `lookup` or
// `per-thread`, through cuGetProcAddress, as CUDA's runtime does. A step is a word, or WORD=NUMBER
// with sizes in MiB. It prints the driver's error code, or the figures asked for. After `strict`,
// an error ends the program with status 3, and after `abort` with SIGABRT.
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MiB (1ul << 20)
typedef void* Ptr;
typedef struct {
  int type, handle_types, location_type, device;
  char rest[72];
} Placement;

// clang-format off
#define FUNCTIONS(X) \
  X(cuInit, , unsigned) \
  X(cuDeviceTotalMem, _v2, size_t*, int) \
  X(cuDevicePrimaryCtxRetain, , Ptr*, int) \
  X(cuDevicePrimaryCtxRelease, _v2, int) \
  X(cuDevicePrimaryCtxReset, _v2, int) \
  X(cuDevicePrimaryCtxSetFlags, _v2, int, unsigned) \
  X(cuCtxCreate, _v4, Ptr*, Ptr, unsigned, int) \
  X(cuCtxDestroy, _v2, Ptr) \
  X(cuCtxSetCurrent, , Ptr) \
  X(cuCtxGetCurrent, , Ptr*) \
  X(cuCtxGetFlags, , unsigned*) \
  X(cuCtxSetFlags, , unsigned) \
  X(cuMemGetInfo, _v2, size_t*, size_t*) \
  X(cuMemAlloc, _v2, Ptr*, size_t) \
  X(cuMemAllocPitch, _v2, Ptr*, size_t*, size_t, size_t, unsigned) \
  X(cuMemFree, _v2, Ptr) \
  X(cuMemAllocAsync, , Ptr*, size_t, Ptr) \
  X(cuMemAllocFromPoolAsync, , Ptr*, size_t, Ptr, Ptr) \
  X(cuMemFreeAsync, , Ptr, Ptr) \
  X(cuDeviceGetDefaultMemPool, , Ptr*, int) \
  X(cuMemPoolCreate, , Ptr*, Placement*) \
  X(cuMemPoolDestroy, , Ptr) \
  X(cuMemPoolSetAttribute, , Ptr, int, uint64_t*) \
  X(cuMemPoolTrimTo, , Ptr, size_t) \
  X(cuMemCreate, , Ptr*, size_t, Placement*, uint64_t) \
  X(cuMemRelease, , Ptr) \
  X(cuMemRetainAllocationHandle, , Ptr*, Ptr) \
  X(cuMemAddressReserve, , char**, size_t, size_t, Ptr, uint64_t) \
  X(cuMemMap, , Ptr, size_t, size_t, Ptr, uint64_t) \
  X(cuMemUnmap, , Ptr, size_t) \
  X(cuModuleLoadData, , Ptr*, const char*) \
  X(cuModuleGetFunction, , Ptr*, Ptr, const char*) \
  X(cuLaunchKernel, , Ptr, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Ptr, Ptr*, Ptr*) \
  X(cuStreamSynchronize, , Ptr) \
  X(cuEventCreate, , Ptr*, unsigned) \
  X(cuEventRecord, , Ptr, Ptr) \
  X(cuEventSynchronize, , Ptr)
#define POINTER(name, suffix, ...) int (*name)(__VA_ARGS__);
static struct { FUNCTIONS(POINTER) } api;
// clang-format on

static const char kernel_source[] =
    ".version 6.0\n.target sm_50\n.address_size 64\n"
    ".visible .entry keep_busy(.param .u64 nanoseconds) {\n"
    "  .reg .u64 %end, %now; .reg .pred %early;\n"
    "  ld.param.u64 %end, [nanoseconds]; mov.u64 %now, %globaltimer; add.u64 %end, %end, %now;\n"
    "again:\n"
    "  mov.u64 %now, %globaltimer; setp.lt.u64 %early, %now, %end; @%early bra again;\n"
    "  ret;\n}\n";

static void find_functions(const char* way) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  int (*lookup)(const char*, void*, int, uint64_t, int*) = dlsym(driver, "cuGetProcAddress_v2");
  lookup("cuGetProcAddress", &lookup, 12050, 0, NULL);
#define FIND(name, suffix, ...)                                               \
  if (strcmp(way, "dlsym") == 0) {                                            \
    api.name = dlsym(driver, #name #suffix);                                  \
  } else {                                                                    \
    lookup(#name, &api.name, 12050, strcmp(way, "per-thread") ? 0 : 2, NULL); \
  }
  FUNCTIONS(FIND)
}

static Ptr context, pool, held[4096];
static char *mapped, *mapped_end;
static int device, count;
static atomic_int wrong, is_over;

static double seconds(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static int keep(int error) {
  count += !error;
  return error;
}

static int launch(uint64_t milliseconds) {
  Ptr module, kernel;
  uint64_t nanoseconds = milliseconds * 1000 * 1000;
  return api.cuModuleLoadData(&module, kernel_source)
             ?: api.cuModuleGetFunction(&kernel, module, "keep_busy")
             ?: api.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, (Ptr[]){&nanoseconds}, NULL);
}

// Takes and frees 1 MiB at a time, in every way, until the main thread says to stop.
static void* churn(void* unused) {
  api.cuCtxSetCurrent(context);
  for (int turn = 0; turn < 300 || !is_over; turn++) {
    Ptr taken;
    if (turn % 3 == 0) {
      wrong += api.cuMemAlloc(&taken, MiB) || api.cuMemFree(taken);
    } else if (turn % 3 == 1) {
      wrong += api.cuMemAllocAsync(&taken, MiB, NULL) || api.cuMemFreeAsync(taken, NULL) ||
               api.cuStreamSynchronize(NULL);
    } else {
      wrong += api.cuMemCreate(&taken, MiB, &(Placement){1, 0, 1}, 0) || api.cuMemRelease(taken);
    }
  }
  return unused;
}

// Forks while threads are inside the driver. A child must get CUDA's error, and not hang.
static int fork_among_threads(int threads) {
  pthread_t started[64];
  for (int i = 0; i < threads; i++) {
    pthread_create(&started[i], NULL, churn, NULL);
  }
  for (int i = 0; i < 20; i++) {
    int status;
    if (fork() == 0) {
      _exit(api.cuMemAlloc(&held[count], MiB) != 3 || api.cuMemFree(held[0]) != 3 ||
            api.cuStreamSynchronize(NULL) != 3 || api.cuMemRelease(held[0]) != 3);
    }
    wrong += wait(&status) < 0 || status;
  }
  is_over = 1;
  for (int i = 0; i < threads; i++) {
    pthread_join(started[i], NULL);
  }
  return wrong;
}

// Many small allocations, freed in another order.
static int scatter(int blocks) {
  int error = 0;
  for (int i = 0; i < blocks; i++) {
    error |= api.cuMemAlloc(&held[count + i], 512 * (1 + i % 7));
  }
  for (int i = 0; i < blocks; i++) {
    error |= api.cuMemFree(held[count + i * 7919 % blocks]);
  }
  return error;
}

static int map(size_t bytes) {
  if (!mapped) {
    api.cuMemAddressReserve(&mapped, 1024 * MiB, 0, NULL, 0);
    mapped_end = mapped;
  }
  mapped_end += bytes;
  return api.cuMemMap(mapped_end - bytes, bytes, 0, held[count - 1], 0);
}

// Gives an error code, or -1 if it has printed figures instead.
static int step(const char* word, size_t number) {
#define IS(name) (strcmp(word, name) == 0)
  size_t bytes = number * MiB, a = 0, b = 0;
  Placement place = {1, 0, 1, device};
  unsigned flags;
  Ptr event;
  // clang-format off
  if (IS("device")) return device = number, 0;
  if (IS("primary")) return api.cuDevicePrimaryCtxRetain(&context, device) ?: api.cuCtxSetCurrent(context);
  if (IS("primary-flags")) return api.cuDevicePrimaryCtxSetFlags(device, number);
  if (IS("release-primary")) return api.cuDevicePrimaryCtxRelease(device);
  if (IS("reset")) return api.cuDevicePrimaryCtxReset(device);
  if (IS("create")) return api.cuCtxCreate(&context, NULL, number, device);
  if (IS("destroy")) return api.cuCtxDestroy(context);
  if (IS("set-flags")) return api.cuCtxSetFlags(number);
  if (IS("plain")) return keep(api.cuMemAlloc(&held[count], bytes));
  if (IS("pitched")) return keep(api.cuMemAllocPitch(&held[count], &a, 600, bytes / 1024, 4));
  if (IS("free")) return api.cuMemFree(held[--count]);
  if (IS("ordered")) return keep(api.cuMemAllocAsync(&held[count], bytes, NULL));
  if (IS("ordered-kib")) return keep(api.cuMemAllocAsync(&held[count], number << 10, NULL));
  if (IS("free-ordered")) return api.cuMemFreeAsync(held[--count], NULL);
  if (IS("default-pool")) return api.cuDeviceGetDefaultMemPool(&pool, device);
  if (IS("own-pool")) return api.cuMemPoolCreate(&pool, &place);
  if (IS("pooled")) return keep(api.cuMemAllocFromPoolAsync(&held[count], bytes, pool, NULL));
  if (IS("threshold")) return api.cuMemPoolSetAttribute(pool, 4, &(uint64_t){bytes});
  if (IS("trim")) return api.cuMemPoolTrimTo(pool, bytes);
  if (IS("destroy-pool")) return api.cuMemPoolDestroy(pool);
  if (IS("handle")) return keep(api.cuMemCreate(&held[count], bytes, &place, 0));
  if (IS("map")) return map(bytes);
  if (IS("retain")) return keep(api.cuMemRetainAllocationHandle(&held[count], mapped + 1));
  if (IS("release")) return api.cuMemRelease(held[--count]);
  if (IS("unmap")) return api.cuMemUnmap(mapped, mapped_end - mapped);
  if (IS("kernel")) return launch(number);
  if (IS("wait")) return api.cuStreamSynchronize(NULL);
  if (IS("wait-event")) return api.cuEventCreate(&event, 0) ?: api.cuEventRecord(event, NULL) ?: api.cuEventSynchronize(event);
  if (IS("threads")) return fork_among_threads(number);
  if (IS("scatter")) return scatter(number);
  if (IS("hold")) return puts("holding"), getchar(), -1;
  if (IS("pid")) return printf("%d\n", getpid()), -1;
  if (IS("flags")) return api.cuCtxGetFlags(&flags) ?: (printf("%u\n", flags), -1);
  if (IS("total")) return api.cuDeviceTotalMem(&a, device) ?: (printf("%g\n", 1. * a / MiB), -1);
  if (IS("info")) return api.cuMemGetInfo(&a, &b) ?: (printf("%g/%g\n", 1. * a / MiB, 1. * b / MiB), -1);
  if (IS("cpu")) return printf("%f/%f\n", seconds(CLOCK_PROCESS_CPUTIME_ID), seconds(CLOCK_MONOTONIC)), -1;
  // clang-format on
  if (IS("time-unhooked") || IS("time-hooked")) {  // in seconds a call
    double began = seconds(CLOCK_THREAD_CPUTIME_ID);
    for (size_t i = 0, is_hooked = IS("time-hooked"); i < number; i++) {
      is_hooked ? api.cuMemAlloc(&event, 512) + api.cuMemFree(event) : api.cuCtxGetCurrent(&event);
    }
    return printf("%g\n", (seconds(CLOCK_THREAD_CPUTIME_ID) - began) / number), -1;
  }
  fprintf(stderr, "no such step: %s\n", word);
  exit(2);
}

int main(int argc, char** argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  find_functions(argv[1]);
  if (api.cuInit(0) == 100) {
    return puts("no GPU"), 0;
  }
  const char* on_error = "";
  for (int i = 2; i < argc; i++) {
    char *word = argv[i], *number = strchr(word, '=');
    if (IS("strict") || IS("abort")) {
      on_error = word;
      continue;
    }
    if (number) {
      *number++ = 0;
    }
    if (IS("exit")) {
      return atoi(number);
    }
    int error = step(word, number ? strtoull(number, NULL, 10) : 0);
    if (error >= 0) {
      printf("%d\n", error);
    }
    if (error > 0 && *on_error) {
      *on_error == 's' ? exit(3) : abort();
    }
  }
}
