// Random number generators that belong to a device, and draw from a private CPU generator.
#pragma once

#include <ATen/core/Generator.h>

namespace emulator {

at::Generator new_generator(int device);
at::Generator& default_generator(int device);

// The generator to give a CPU kernel in place of a device's.
at::Generator host_generator(const at::Generator& generator);

}  // namespace emulator
