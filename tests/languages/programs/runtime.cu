// As nvcc builds programs, with CUDA's runtime linked in. It prints what it finds, as JSON.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <ctime>

constexpr size_t MiB = 1 << 20;

__global__ void keep_busy(unsigned long long nanoseconds) {
  unsigned long long began, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now - began < nanoseconds);
}

void check(cudaError_t error) {
  if (error != cudaSuccess) {
    fprintf(stderr, "%s\n", cudaGetErrorString(error));
    exit(3);
  }
}

// The CPU's seconds in a wait for a kernel of one second.
template <typename Wait>
double cost_of(Wait wait) {
  keep_busy<<<1, 1>>>(1000 * 1000 * 1000);
  clock_t began = clock();
  check(wait());
  return double(clock() - began) / CLOCKS_PER_SEC;
}

// Usage: runtime MIB_TO_HOLD [MIB_TO_TRY]
int main(int argc, char** argv) {
  void *held, *more;
  check(cudaMalloc(&held, atol(argv[1]) * MiB));
  if (argc < 3) {
    return 0;
  }
  size_t free, total, pitch, bytes = atol(argv[2]) * MiB;
  cudaDeviceProp properties;
  cudaEvent_t event;
  check(cudaMemGetInfo(&free, &total));
  check(cudaGetDeviceProperties(&properties, 0));
  check(cudaEventCreate(&event));
  double device = cost_of([] { return cudaDeviceSynchronize(); });
  double of_event = cost_of([&] { return cudaEventRecord(event), cudaEventSynchronize(event); });
  int plain = cudaMalloc(&more, bytes), pitched = cudaMallocPitch(&more, &pitch, MiB, bytes / MiB);
  int ordered = cudaMallocAsync(&more, bytes, 0);
  printf(R"({"free": %zu, "totals": [%zu, %zu], "cpu": [%f, %f], "errors": [%d, %d, %d]})"
         "\n",
         free, total, properties.totalGlobalMem, device, of_event, plain, pitched, ordered);
}
