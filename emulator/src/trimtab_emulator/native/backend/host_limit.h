// Most kernels' results are charged to the card only once the CPU has computed them. This stops a
// result that could never fit from exhausting the host first.
#pragma once

namespace emulator {

// While one exists, an absurdly large CPU allocation on this thread is the device's out-of-memory
// error.
class HostLimit {
 public:
  explicit HostLimit(int device);
  ~HostLimit();

 private:
  int outer_device_;
};

}  // namespace emulator
