// The pager's fast path. It stands before each CUDA kernel in the dispatcher and, while there is
// room, only notes new storages and catches running out of memory. All else is in Python, which it
// reaches through the kernels that hooks.py registers under kPython. It needs no CUDA headers.
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <string_view>

namespace {

using c10::IValue;
using torch::jit::Stack;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// These agree with operators.py and hooks.py.
enum Trait { kDraws = 1, kResumes = 2, kCollective = 4, kConvolution = 8 };
enum Mode { kOff, kWatching, kEngaged };
enum Place { kProgram, kPager, kKernel, kResumingKernel, kConvolutionKernel };
constexpr auto kPython = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

std::atomic<int> mode = kOff;
thread_local int place = kProgram;
size_t smallest_page;

struct Birth {
  WeakStorage storage;
  int64_t time;
};

struct Call;
// Guards these two. Nothing that takes the GIL is done under it.
std::mutex mutex;
Call* calls = nullptr;
auto& births = *new std::vector<Birth>;

template <typename Function>
void for_each_tensor(const IValue& value, const Function& function) {
  if (value.isTensor()) {
    if (value.toTensor().defined() && value.toTensor().has_storage()) {
      function(value.toTensor());
    }
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    for (const IValue& item : value.toListRef()) {
      for_each_tensor(item, function);
    }
  }
}

// An operator that is running without Python. It keeps the arguments for a second try, and lets
// the pager see which storages it must not move meanwhile.
struct Call {
  Call(const Stack& stack, size_t count) : arguments(stack.end() - count, stack.end()) {
    std::lock_guard lock(mutex);
    is_too_late = mode == kEngaged;
    next = std::exchange(calls, this);
  }

  ~Call() {
    std::lock_guard lock(mutex);
    Call** link = &calls;
    while (*link != this) {
      link = &(*link)->next;
    }
    *link = next;
  }

  c10::SmallVector<IValue, 8> arguments;
  Call* next;
  bool is_too_late;
};

struct PlaceGuard {
  explicit PlaceGuard(int inner) : outer(std::exchange(place, inner)) {}
  ~PlaceGuard() { place = outer; }
  int outer;
};

void note_birth(const at::Tensor& tensor) {
  if (!tensor.is_cuda() || tensor.storage().nbytes() < smallest_page) {
    return;
  }
  std::chrono::nanoseconds time = std::chrono::steady_clock::now().time_since_epoch();
  std::lock_guard lock(mutex);
  if (births.size() == births.capacity()) {
    auto is_dead = [](const Birth& birth) { return birth.storage.expired(); };
    births.erase(std::remove_if(births.begin(), births.end(), is_dead), births.end());
    births.reserve(2 * births.size() + 64);
  }
  births.push_back({tensor.storage().getWeakStorageImpl(), time.count()});
}

// It errs towards yes. Python then tries again, and lets any other error through.
bool may_be_lack_of_memory(const std::exception& error) {
  std::string_view text = error.what();
  for (const char* sign : {"out of memory", "ALLOC", "exceed allowed", "NOT_INITIALIZED",
                           "INTERNAL_ERROR", "unable to find an engine"}) {
    if (text.find(sign) != text.npos) {
      return true;
    }
  }
  return false;
}

at::Generator generator_of(c10::ArrayRef<IValue> arguments) {
  c10::Device device(c10::kCUDA);
  for (const IValue& value : arguments) {
    if (value.isGenerator()) {
      return value.toGenerator();
    } else if (value.isDevice() && value.toDevice().is_cuda()) {
      device = value.toDevice();
    } else if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_cuda()) {
      device = value.toTensor().device();
    }
  }
  return at::globalContext().defaultGenerator(device);
}

bool returns_new_tensors(const c10::FunctionSchema& schema) {
  auto is_new = [](const c10::Argument& result) { return !result.alias_info(); };
  return std::any_of(schema.returns().begin(), schema.returns().end(), is_new);
}

// What a failed try may have changed.
class SideEffects {
 public:
  SideEffects(c10::ArrayRef<IValue> arguments, int traits, uint64_t statistics) {
    if (traits & kDraws) {
      generator_ = generator_of(arguments);
      state_ = generator_.get_state();
    }
    for (size_t i = 0; statistics >> i; i++) {
      if (statistics >> i & 1) {
        for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
          saved_.emplace_back(tensor, tensor.clone());
        });
      }
    }
  }

  void undo() {
    if (generator_.defined()) {
      generator_.set_state(state_);
    }
    for (auto& [tensor, copy] : saved_) {
      tensor.copy_(copy);
    }
  }

 private:
  at::Generator generator_;
  at::Tensor state_;
  std::vector<std::pair<at::Tensor, at::Tensor>> saved_;
};

class Guard : public c10::OperatorKernel {
 public:
  Guard(const c10::OperatorHandle& op, c10::DispatchKey key, int traits, uint64_t statistics)
      : kernel_(op.getComputedKernelForDispatchKey(key)),
        count_(op.schema().arguments().size()),
        training_(op.schema().argumentIndexWithName("training")),
        traits_(traits),
        statistics_(statistics),
        inside_(traits & kResumes       ? kResumingKernel
                : traits & kConvolution ? kConvolutionKernel
                                        : kKernel),
        makes_storages_(returns_new_tensors(op.schema())) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    int outer = place, now = mode.load(std::memory_order_relaxed);
    if (outer == kPager) {
      PlaceGuard inside(inside_);
      kernel_.callBoxed(op, keys, stack);
    } else if (now != kOff && traits_ & kCollective) {
      op.redispatchBoxed(keys.add(kPython), stack);
    } else if (now == kOff || outer == kKernel || outer == kConvolutionKernel) {
      kernel_.callBoxed(op, keys, stack);
    } else if ((now == kEngaged && outer == kProgram) || !attempt(op, keys, *stack, outer)) {
      op.redispatchBoxed(keys.add(kPython), stack);
    }
  }

 private:
  // If it returns false, the stack and all else are as they were.
  bool attempt(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack, int outer) {
    size_t base = stack.size() - count_;
    Call call(stack, count_);
    if (call.is_too_late && outer == kProgram) {
      return false;
    }
    PlaceGuard inside(inside_);
    bool updates = !training_ || call.arguments[*training_].toBool();
    SideEffects effects(call.arguments, traits_, updates ? statistics_ : 0);
    try {
      kernel_.callBoxed(op, keys, &stack);
    } catch (const std::exception& error) {
      // An inner operator's failure has been to Python already, and may have come after a write.
      bool is_final = traits_ & kResumes && !dynamic_cast<const c10::Error*>(&error);
      if (is_final || !may_be_lack_of_memory(error)) {
        throw;
      }
      effects.undo();
      stack.resize(base);
      stack.insert(stack.end(), call.arguments.begin(), call.arguments.end());
      return false;
    }
    if (outer == kProgram && makes_storages_) {
      for (size_t i = base; i < stack.size(); i++) {
        for_each_tensor(stack[i], note_birth);
      }
    }
    return true;
  }

  c10::SafeKernelFunction kernel_;
  size_t count_;
  std::optional<int> training_;
  int traits_;
  uint64_t statistics_;  // one bit for each argument
  int inside_;
  bool makes_storages_;
};

struct NoWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" {

void trimtab_guard(const char* name, const char* overload, const char* key_name, int traits,
                   uint64_t statistics, size_t smallest) {
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;
  smallest_page = smallest;
  auto& dispatcher = c10::Dispatcher::singleton();
  c10::OperatorHandle op = dispatcher.findSchemaOrThrow(name, overload);
  c10::DispatchKey key = c10::parseDispatchKey(key_name);
  auto guard = std::make_unique<Guard>(op, key, traits, statistics);
  NoWarnings silent;  // of a kernel being overridden
  c10::WarningUtils::WarningHandlerGuard handler(&silent);
  registrations.push_back(dispatcher.registerImpl(
      op.operator_name(), key, c10::KernelFunction::makeFromBoxedFunctor(std::move(guard)),
      std::nullopt, nullptr, "trimtab's pager"));
}

void trimtab_set_mode(int next) {
  std::lock_guard lock(mutex);
  mode = next;
}

int trimtab_place() {
  return place;
}

int trimtab_exchange_place(int next) {
  return std::exchange(place, next);
}

// Returns a weak reference that the caller owns, or null if there are no more.
c10::StorageImpl* trimtab_take_birth(int64_t* time) {
  std::lock_guard lock(mutex);
  if (births.empty()) {
    return nullptr;
  }
  Birth birth = std::move(births.back());
  births.pop_back();
  *time = birth.time;
  return birth.storage.release();
}

bool trimtab_is_in_use(const c10::StorageImpl* storage) {
  std::lock_guard lock(mutex);
  bool found = false;
  for (const Call* call = calls; call; call = call->next) {
    for (const IValue& value : call->arguments) {
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        found |= tensor.storage().unsafeGetStorageImpl() == storage;
      });
    }
  }
  return found;
}

}  // extern "C"
