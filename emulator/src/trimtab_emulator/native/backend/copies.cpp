#include "copies.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>

#include <cstring>

#include "flights.h"
#include "pinned.h"
#include "tensors.h"
#include "waits.h"

namespace emulator {
namespace {

using at::Tensor;

// CUDA stages a pageable upload of up to this size and returns; a larger one holds the caller.
constexpr size_t kLargestStagedUpload = 64 << 10;

// The time is booked before any bytes move, so the real memcpy runs within the emulated time.
Span book_copy(Stream& stream, CopyEngine& engine, Nanoseconds duration) {
  Span span = engine.book(std::max(stream.idle_at, now()), duration);
  stream.idle_at = span.end;
  return span;
}

void copy_with_host(const Tensor& to, const Tensor& from, bool non_blocking) {
  bool upload = from.is_cpu();
  const Tensor& on_device = upload ? to : from;
  auto* target = static_cast<char*>(to.mutable_data_ptr());
  auto* source = static_cast<char*>(const_cast<void*>(from.const_data_ptr()));
  char* host = upload ? source : target;
  size_t size = to.nbytes();
  int device = on_device.device().index();
  use_device(device);
  Stream& stream = current_stream(device);
  Card& card = card_of(device);
  bool pinned = is_pinned(host);
  check(pinned && !is_pinned(host + size - 1) ? kInvalidValue : kSuccess);
  reach_over_bus(on_device, upload);
  Step step;
  Span span;
  {
    StateLock lock;
    step = stream.next_step();
    const char* name = upload ? "a copy from the host" : "a copy to the host";
    access_tensor(on_device, step, upload, name);
    access_pinned(host, {step, {0, static_cast<int64_t>(size)}, !upload, name});
    Nanoseconds duration = card.copy_latency + card.copy_time(size);
    span = book_copy(stream, upload ? card.copy_in : card.copy_out, duration);
  }
  card.counters[kCopies]++;
  card.counters[upload ? kH2dBytes : kD2hBytes] += size;
  if (pinned) {
    land_overlapping(host, size, !upload);
  }
  bool asynchronous = pinned && non_blocking;
  {
    std::lock_guard running(stream.running);
    if (asynchronous && !upload) {
      start_download(step, host, source, size);
    } else {
      memcpy(target, source, size);
    }
  }
  if (asynchronous) {
    if (upload) {
      start_upload(step, host, size);
    }
  } else if (!upload || !non_blocking) {
    synchronize(mark_stream(stream));
  } else if (size > kLargestStagedUpload) {
    stall(device, span.end);
  }
}

// As in PyTorch, it runs on the source's current stream, fenced against the destination's.
void copy_between_devices(const Tensor& to, const Tensor& from) {
  int source = from.device().index(), target = to.device().index();
  use_device(source);
  use_device(target);
  reach_over_bus(from, false);
  reach_over_bus(to, true);
  Stream &sender = current_stream(source), &receiver = current_stream(target);
  {
    StateLock lock;
    sender.wait_for(receiver.mark());
    Step step = sender.next_step();
    access_tensor(from, step, false, "a copy between devices");
    access_tensor(to, step, true, "a copy between devices");
    Nanoseconds duration =
        std::max(card_of(source).copy_time(to.nbytes()), card_of(target).copy_time(to.nbytes()));
    Span sent = book_copy(sender, card_of(source).copy_out, duration);
    sender.idle_at = card_of(target).copy_in.book(sent.start, duration).end;
    receiver.wait_for(sender.mark());
  }
  std::scoped_lock running(sender.running, receiver.running);
  memcpy(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
}

void copy_bytes(const Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_cuda() && from.is_cuda()) {
    copy_between_devices(to, from);
  } else {
    copy_with_host(to, from, non_blocking);
  }
}

bool same_bytes(const Tensor& a, const Tensor& b) {
  bool same_order = (a.is_contiguous() && b.is_contiguous()) ||
                    (a.strides() == b.strides() && a.is_non_overlapping_and_dense());
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() && same_order &&
         a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

// The tensor itself if it can be sent as it is, else an empty one beside it that can.
Tensor flat_stand_in(const Tensor& tensor, c10::IntArrayRef sizes, c10::ScalarType dtype) {
  bool flat = tensor.sizes() == sizes && tensor.scalar_type() == dtype && tensor.is_contiguous() &&
              !tensor.is_conj() && !tensor.is_neg();
  return flat ? tensor : at::empty(sizes, tensor.options().dtype(dtype));
}

}  // namespace

void copy_across(const Tensor& to, const Tensor& from, bool non_blocking) {
  at::assert_no_internal_overlap(to);
  if (to.sizes() != from.sizes()) {
    from.expand(to.sizes());  // throws if it does not broadcast
  }
  if (to.numel() == 0) {
    return;
  }
  if (same_bytes(to, from)) {
    return copy_bytes(to, from, non_blocking);
  }
  if (non_blocking && to.is_cpu() && is_pinned(to.const_data_ptr())) {
    // PyTorch applies a lazy conj or neg to the host's bytes at once, and the copy overwrites them.
    Tensor unmarked = from.alias();
    unmarked._set_conj(to.is_conj());
    unmarked._set_neg(to.is_neg());
    if (same_bytes(to, unmarked)) {
      return copy_bytes(to, unmarked, true);
    }
  }
  // A copy engine moves only flat bytes, so PyTorch goes through temporaries. Those on a device
  // take its memory, and those on the host are pageable. It converts the dtype on the device for
  // a non-blocking copy, and otherwise on the host.
  bool convert_first = from.is_cuda() == non_blocking;
  c10::ScalarType dtype = (convert_first ? to : from).scalar_type();
  Tensor sent = flat_stand_in(from, to.sizes(), dtype);
  Tensor received = flat_stand_in(to, to.sizes(), dtype);
  if (!sent.is_same(from)) {
    sent.copy_(from);
  }
  copy_bytes(received, sent, non_blocking);
  if (!received.is_same(to)) {
    to.copy_(received);
  }
}

}  // namespace emulator
