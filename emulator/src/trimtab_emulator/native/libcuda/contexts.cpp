// Starting the driver, devices and contexts.
#include <cstdio>
#include <cstring>
#include <string>

#include "state.h"

namespace emulator::libcuda {
namespace {

// Not a vector, which would be destroyed before a program's exit handlers have used it.
constexpr int kDeepest = 64;
thread_local Context* context_stack[kDeepest];
thread_local int depth;

void end_context(Context& context) {
  if (context.is_active) {
    context.is_active = false;
    free_allocations_of(context);
    if (context.is_primary) {
      close_context(context.device);
      primary_flags(context.device) = 0;
    } else {
      release(gpu_of(context.device), machine()->context_bytes);
    }
  }
}

// Those of an H100, by CUdevice_attribute. Any other is 0.
const auto& kAttributes = *new std::map<int, int>{
    {1, 1024},    // threads in a block
    {10, 32},     // threads in a warp
    {12, 65536},  // registers in a block
    {15, 1},      // copies overlap kernels
    {16, 132},    // multiprocessors
    {19, 1},      // host memory can be mapped
    {31, 1},      // kernels run at once
    {39, 2048},   // threads on a multiprocessor
    {40, 2},      // copy engines
    {41, 1},      // unified addressing
    {75, 9},      // the major compute capability
    {82, 65536},  // registers on a multiprocessor
    {102, 1},     // cuMemMap
    {115, 1},     // pools
};

}  // namespace

State& state() {
  static State& made = *new State;
  return made;
}

Context* current_context() {
  return depth ? context_stack[depth - 1] : nullptr;
}

extern "C" {

Status cuInit(unsigned flags) {
  if (in_bad_fork()) {
    return kInitializationError;
  }
  if (flags || !device_count()) {
    return flags ? kInvalidValue : kNoDevice;
  }
  mark_initialised();
  std::lock_guard lock(state().mutex);
  state().is_initialised = true;
  return kSuccess;
}

Status cuDeviceGetCount(int* count) {
  return when_ready([&] { return give(count, device_count()); });
}

Status cuDeviceGet(int* device, int ordinal) {
  return on_device(ordinal, [&] { return give(device, ordinal); });
}

Status cuDeviceGetName(char* name, int size, int device) {
  return on_device(device, [&] {
    return name && size > 0 && snprintf(name, size, "%s", kCardName) ? kSuccess : kInvalidValue;
  });
}

Status cuDeviceGetUuid(unsigned char* uuid, int device) {
  return on_device(device, [&] {
    std::string digits = card_of(device).uuid + strlen("GPU");
    std::erase(digits, '-');
    for (int i = 0; uuid && i < 16; i++) {
      uuid[i] = std::stoi(digits.substr(2 * i, 2), nullptr, 16);
    }
    return uuid ? kSuccess : kInvalidValue;
  });
}

Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  return on_device(device, [&] {
    return give(value, kAttributes.contains(attribute) ? kAttributes.at(attribute) : 0);
  });
}

Status cuDeviceTotalMem_v2(size_t* bytes, int device) {
  return on_device(device, [&] { return give(bytes, machine()->memory); });
}

Status cuDevicePrimaryCtxRetain(Context** context, int device) {
  return on_device(device, [&] {
    if (Status error = context ? open_context(device) : kInvalidValue) {
      return error;
    }
    Context& primary = state().primaries[device];
    primary.device = device;
    primary.is_primary = primary.is_active = true;
    primary.references++;
    state().contexts.insert(&primary);
    return give(context, &primary);
  });
}

Status cuDevicePrimaryCtxRelease(int device) {
  return on_device(device, [&] {
    Context& primary = state().primaries[device];
    if (primary.references == 0) {
      return kInvalidContext;
    }
    if (--primary.references == 0) {
      end_context(primary);
    }
    return kSuccess;
  });
}

Status cuDevicePrimaryCtxReset(int device) {
  return on_device(device, [&] {
    end_context(state().primaries[device]);
    return kSuccess;
  });
}

Status cuDevicePrimaryCtxSetFlags(int device, unsigned flags) {
  return on_device(device, [&] {
    if (!are_valid_flags(flags)) {
      return kInvalidValue;
    }
    primary_flags(device) = flags;
    return kSuccess;
  });
}

Status cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  return on_device(device, [&] {
    return flags ? (*flags = primary_flags(device), give(is_active, has_context(device)))
                 : kInvalidValue;
  });
}

Status cuCtxCreate_v2(Context** context, unsigned flags, int device) {
  return on_device(device, [&] {
    if (!context || !are_valid_flags(flags)) {
      return kInvalidValue;
    }
    if (!reserve(gpu_of(device), machine()->context_bytes)) {
      card_of(device).counters[kOoms]++;
      return kOutOfMemory;
    }
    *context = new Context{.device = device, .is_active = true, .own_flags = flags};
    state().contexts.insert(*context);
    return cuCtxPushCurrent_v2(*context);
  });
}

Status cuCtxCreate_v3(Context** context, void*, int affinities, unsigned flags, int device) {
  return affinities ? kUnsupported : cuCtxCreate_v2(context, flags, device);
}

Status cuCtxCreate_v4(Context** context, void*, unsigned flags, int device) {
  return cuCtxCreate_v2(context, flags, device);
}

// The object stays, since it may be current in other threads.
Status cuCtxDestroy_v2(Context* context) {
  return when_ready([&] {
    if (!state().contexts.contains(context) || context->is_primary || !context->is_active) {
      return kInvalidContext;
    }
    end_context(*context);
    return context == current_context() ? cuCtxPopCurrent_v2(nullptr) : kSuccess;
  });
}

Status cuCtxPushCurrent_v2(Context* context) {
  return when_ready([&] {
    if (!state().contexts.contains(context)) {
      return kInvalidContext;
    }
    return depth < kDeepest ? give(&context_stack[depth++], context) : kUnsupported;
  });
}

Status cuCtxPopCurrent_v2(Context** context) {
  return when_ready([&] {
    if (depth == 0) {
      return kInvalidContext;
    }
    give(context, context_stack[--depth]);
    return kSuccess;
  });
}

Status cuCtxSetCurrent(Context* context) {
  return when_ready([&] {
    if (context && !state().contexts.contains(context)) {
      return kInvalidContext;
    }
    cuCtxPopCurrent_v2(nullptr);
    return context ? cuCtxPushCurrent_v2(context) : kSuccess;
  });
}

Status cuCtxGetCurrent(Context** context) {
  return when_ready([&] { return give(context, current_context()); });
}

Status cuCtxGetDevice(int* device) {
  return in_context([&](Context& context) { return give(device, context.device); });
}

Status cuCtxGetDevice_v2(int* device, Context* context) {
  return !context ? cuCtxGetDevice(device) : when_ready([&] {
    return state().contexts.contains(context) ? give(device, context->device) : kInvalidContext;
  });
}

Status cuCtxGetFlags(unsigned* flags) {
  return in_context([&](Context& context) { return give(flags, context.flags()); });
}

Status cuCtxSetFlags(unsigned flags) {
  return in_context([&](Context& context) {
    if (context.is_primary) {
      return cuDevicePrimaryCtxSetFlags(context.device, flags);
    }
    return are_valid_flags(flags) ? give(&context.own_flags, flags) : kInvalidValue;
  });
}

}  // extern "C"
}  // namespace emulator::libcuda
