// Runs a CUDA grid on the CPU: one block at a time, with one fiber per thread.
//
// The schedule maximizes divergence. Each thread runs until a barrier or a shuffle, and each warp
// until a barrier, in ascending or descending order, so a missing barrier makes some thread read a
// value too early or too late. Shared memory is initialized to NaN and ends at a guard page.
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <string>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

dim3 threadIdx, blockIdx, blockDim, gridDim;
unsigned char (*pycsx::shared_memory_pointer)[];

// tests/emulator/__init__.py reads and writes this through ctypes.
struct Settings {
  int reversed = 0;
  int multiprocessors = 2;
  int shared_limit = 64 << 10;
  int launch_error = 0;  // the cudaError_t that every launch returns
  int skipped_line = 0;
  char skipped_file[256] = "";  // relative to csrc, because a compiler cache may rewrite __FILE__
  int current_device = -1;      // the device of the current context, or -1 without one
  int initialized_devices = 0;  // bit d is set once device d has a context
  int launch_device = -1;
  uintptr_t launch_stream = 0;
  int launch_count = 0;
};
__attribute__((visibility("default"))) Settings emulator_settings;

namespace emulator {
namespace {

constexpr int kWarpSize = 32, kMaxThreadsPerBlock = 1024, kDeviceCount = 2;
constexpr size_t kStackBytes = 256 << 10, kDefaultSharedMemoryLimit = 48 << 10,
                 kMaxSharedMemoryBytes = 256 << 10;

enum class State { kAtShuffle, kAtBarrier, kDone };

struct Context {
  jmp_buf registers;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

struct Fiber : Context {
  bool started = false;
  State state;
  int line, source;
  uint64_t sent_value, received_value;
};

Settings& settings = emulator_settings;
std::mutex launch_mutex;
std::map<std::pair<void*, int>, size_t> shared_memory_limits;
Context scheduler;
Fiber fibers[kMaxThreadsPerBlock];
const std::function<void()>* thread_body;
const char* failure_message = "";

// Allocates `bytes` between two guard pages.
unsigned char* allocate_guarded(size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE);
  auto* mapping = static_cast<unsigned char*>(
      mmap(nullptr, bytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(mapping + page, bytes, PROT_READ | PROT_WRITE);
  return mapping + page;
}

// Bypasses AddressSanitizer's interceptor, which would clear its stack metadata at every switch.
const auto libc_longjmp =
    reinterpret_cast<void (*)(jmp_buf, int)>(dlsym(dlopen("libc.so.6", RTLD_NOW), "_longjmp"));

// swapcontext makes a system call on every switch, so setcontext is used only to enter a new stack.
void switch_to(Context& from, Context& to, ucontext_t* entry = nullptr) {
  [[maybe_unused]] void* sanitizer_state;
  __sanitizer_start_switch_fiber(&sanitizer_state, to.stack, to.stack_bytes);
  if (!_setjmp(from.registers)) entry ? void(setcontext(entry)) : libc_longjmp(to.registers, 1);
  __sanitizer_finish_switch_fiber(sanitizer_state, &from == &scheduler ? nullptr : &scheduler.stack,
                                  &from == &scheduler ? nullptr : &scheduler.stack_bytes);
}

void yield_to_scheduler(State state) {
  fibers[threadIdx.x].state = state;
  switch_to(fibers[threadIdx.x], scheduler);
}

void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  for (;;) (*thread_body)(), yield_to_scheduler(State::kDone);
}

void resume_thread(int thread) {
  Fiber& fiber = fibers[thread];
  threadIdx = thread;
  if (fiber.started) return switch_to(scheduler, fiber);
  if (!fiber.stack) fiber.stack = allocate_guarded(fiber.stack_bytes = kStackBytes);
  fiber.started = true;
  static ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack = {const_cast<void*>(fiber.stack), 0, kStackBytes};
  makecontext(&entry, fiber_main, 0);
  switch_to(scheduler, fiber, &entry);
}

int get_scheduled_index(int step, int count) { return settings.reversed ? count - 1 - step : step; }

bool fail_launch(const char* message) {
  failure_message = message;
  for (Fiber& fiber : fibers) fiber.started = false;
  return false;
}

// Runs a warp until all its lanes have finished or reached a barrier.
bool run_warp(int first) {
  for (Fiber* lanes = fibers + first;;) {
    for (int step = 0; step < kWarpSize; ++step)
      resume_thread(first + get_scheduled_index(step, kWarpSize));
    const auto shuffling_count = std::count_if(lanes, lanes + kWarpSize, [](const Fiber& fiber) {
      return fiber.state == State::kAtShuffle;
    });
    if (shuffling_count == 0) return true;
    if (shuffling_count < kWarpSize) return fail_launch("only part of a warp reached a shuffle");
    uint64_t ballot = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) ballot |= (lanes[lane].sent_value & 1) << lane;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      if (lanes[lane].source < 0) return fail_launch("a shuffle named only part of its warp");
      const int source = lanes[lane].source;
      lanes[lane].received_value =
          source == kBallot ? ballot : lanes[source % kWarpSize].sent_value;
    }
  }
}

bool run_block() {
  for (const int warps = blockDim.x / kWarpSize;;) {
    for (int step = 0; step < warps; ++step) {
      if (!run_warp(get_scheduled_index(step, warps) * kWarpSize)) return false;
    }
    for (const Fiber* fiber = fibers; fiber < fibers + blockDim.x; ++fiber) {
      const bool is_at_other_barrier =
          fiber->state == State::kAtBarrier && fiber->line != fibers[0].line;
      if (is_at_other_barrier || fiber->state != fibers[0].state) {
        return fail_launch("only part of a block reached a barrier");
      }
    }
    if (fibers[0].state == State::kDone) return true;
  }
}

}  // namespace

void synchronize_block(const char* file, int line) {
  if (line == settings.skipped_line && std::strstr(file, settings.skipped_file)) return;
  fibers[threadIdx.x].line = line;
  yield_to_scheduler(State::kAtBarrier);
}

uint64_t exchange_in_warp(uint64_t value, int source, unsigned mask) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.sent_value = value, fiber.source = mask == 0xffffffffu ? source : -1;
  yield_to_scheduler(State::kAtShuffle);
  return fiber.received_value;
}

cudaError_t set_shared_memory_limit(void* kernel, int bytes) {
  const std::lock_guard lock(launch_mutex);
  if (bytes > settings.shared_limit) return cudaErrorInvalidValue;
  shared_memory_limits[{kernel, settings.current_device}] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, void* kernel,
                   const std::function<void()>& run) {
  const std::lock_guard lock(launch_mutex);
  if (settings.launch_error) return cudaError_t(settings.launch_error);
  if (settings.current_device < 0) cudaSetDevice(0);
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  if (blocks == 0 || blocks > 0x7fffffff || threads == 0 || threads > kMaxThreadsPerBlock ||
      threads % kWarpSize) {
    return cudaErrorInvalidConfiguration;
  }
  const size_t bytes = config.dynamicSmemBytes;
  if (bytes > std::max(kDefaultSharedMemoryLimit,
                       shared_memory_limits[{kernel, settings.current_device}])) {
    return cudaErrorInvalidValue;
  }
  ++settings.launch_count;
  settings.launch_device = settings.current_device;
  settings.launch_stream = reinterpret_cast<uintptr_t>(config.stream);
  static unsigned char* const shared = allocate_guarded(kMaxSharedMemoryBytes);
  unsigned char* block_memory = shared + kMaxSharedMemoryBytes - (bytes + 15) / 16 * 16;
  pycsx::shared_memory_pointer = reinterpret_cast<unsigned char (*)[]>(block_memory);
  gridDim = blocks, blockDim = threads, thread_body = &run;
  for (unsigned step = 0; step < blocks; ++step) {
    blockIdx = get_scheduled_index(step, blocks);
    std::memset(block_memory, 0xff, bytes);
    if (!run_block()) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

}  // namespace emulator

cudaError_t cudaGetDevice(int* device) {
  *device = std::max(0, emulator_settings.current_device);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= emulator::kDeviceCount) return cudaErrorInvalidDevice;
  emulator_settings.current_device = device;
  emulator_settings.initialized_devices |= 1 << device;
  return cudaSuccess;
}

// A context handle is its device index plus one, so that null means no context.
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long) {
  const auto get_context = +[](void** context) {
    *context = reinterpret_cast<void*>(intptr_t(emulator_settings.current_device) + 1);
    return 0;
  };
  const auto set_context = +[](void* context) {
    emulator_settings.current_device = reinterpret_cast<intptr_t>(context) - 1;
    return 0;
  };
  const std::map<std::string, void*> functions{
      {"cuCtxGetCurrent", reinterpret_cast<void*>(get_context)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(set_context)}};
  *function = functions.at(name);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? emulator_settings.multiprocessors
                                                       : emulator_settings.shared_limit;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorLaunchFailure ? emulator::failure_message : "invalid launch";
}
