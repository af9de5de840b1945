// Of stream capture, only the rule against unsafe calls, in the global mode. No graph is recorded.
#include "state.h"

namespace emulator::libcuda {
namespace {

enum Mode { kGlobal = 0 };
thread_local int own_mode = kGlobal;

}  // namespace

Status check_captures() {
  if (own_mode != kGlobal || state().captures.empty()) {
    return kSuccess;
  }
  for (auto& [stream, is_invalidated] : state().captures) {
    is_invalidated = true;
  }
  return kCaptureUnsupported;
}

extern "C" {

Status cuThreadExchangeStreamCaptureMode(int* mode) {
  return mode ? (std::swap(*mode, own_mode), kSuccess) : kInvalidValue;
}

Status cuStreamBeginCapture_v2(Stream* stream, int mode) {
  return mode != kGlobal ? kUnsupported : on_stream(stream, [](Stream& own) {
    return state().captures.emplace(&own, false).second ? kSuccess : kInvalidValue;
  });
}

Status cuStreamIsCapturing(Stream* stream, int* status) {
  return on_stream(stream, [&](Stream& own) {
    return give(status, state().captures.contains(&own) ? 1 + state().captures[&own] : 0);
  });
}

Status cuStreamEndCapture(Stream* stream, void** graph) {
  return on_stream(stream, [&](Stream& own) {
    auto capture = state().captures.extract(&own);
    return !capture ? kInvalidValue : capture.mapped() ? kCaptureInvalidated : give(graph, nullptr);
  });
}

}  // extern "C"
}  // namespace emulator::libcuda
