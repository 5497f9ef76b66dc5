// Device selection and kernel launches. No other file calls the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/base.h"

#define PYCSX_DEVICE __device__ __forceinline__

namespace pycsx {

inline void check_status(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears the error, or the next call would report it again
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    const std::string version =
        std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
    throw std::runtime_error(
        "pycsx was built with CUDA " + version +
        ", which is newer than the NVIDIA driver; update the driver, or reinstall pycsx with " +
        (status == cudaErrorInsufficientDriver
             ? "an older nvcc"
             : "the GPU's compute capability in PYCSX_CUDA_ARCHS, so that the driver does not have "
               "to compile PTX"));
  }
  if (status == cudaErrorNoKernelImageForDevice) {
    throw std::runtime_error(
        "pycsx has no kernels for this GPU; reinstall it with the GPU's compute capability in "
        "PYCSX_CUDA_ARCHS");
  }
  throw std::runtime_error(std::string("CUDA error in pycsx: ") + cudaGetErrorString(status));
}

// Looks up a driver API function, so that the module does not link against libcuda.
template <typename Function>
Function* find_driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 13000
  check_status(cudaGetDriverEntryPointByVersion(name, &function, 13000, cudaEnableDefault));
#else
  check_status(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault));
#endif
  if (!function) check_status(cudaErrorInsufficientDriver);
  return reinterpret_cast<Function*>(function);
}

struct Grid {
  int64_t block_count;
  int thread_count;
  int64_t shared_bytes = 0;
};

// Makes context.device the thread's current device for the lifetime of the guard.
//
// It restores the driver context instead of the device index. A thread without a context reports
// device 0, and cudaSetDevice(0) would create a context there, which allocates GPU memory.
class DeviceGuard {
 public:
  explicit DeviceGuard(const LaunchContext& context) : context_(context) {
    int device;
    check_status(cudaGetDevice(&device));
    get_driver().get_current_context(&previous_context_);
    has_switched_ = device != context.device || !previous_context_;
    if (has_switched_) check_status(cudaSetDevice(context.device));
  }
  ~DeviceGuard() {
    if (has_switched_) get_driver().set_current_context(previous_context_);
  }
  DeviceGuard(const DeviceGuard&) = delete;

  int multiprocessor_count() const { return get_attribute(cudaDevAttrMultiProcessorCount); }
  int shared_memory_limit() const { return get_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }

  // Returns enough blocks to fill the device, for a grid-stride loop over `task_count` blocks'
  // work.
  int64_t select_block_count(int64_t task_count) const {
    return min_i64(task_count, 32 * multiprocessor_count());
  }

  // Launches `kernel` on context.stream.
  template <typename... Parameters, typename... Arguments>
  void launch(void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) const {
    if (grid.shared_bytes > kDefaultSharedMemoryLimit) {
      // Always request the device's maximum, so that concurrent calls cannot lower the limit.
      check_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        shared_memory_limit()));
    }
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(grid.block_count);
    config.blockDim = dim3(grid.thread_count);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = reinterpret_cast<cudaStream_t>(context_.stream);
    check_status(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

 private:
  static constexpr int kDefaultSharedMemoryLimit = 48 << 10;

  struct Driver {
    int (*get_current_context)(void**) = find_driver_function<int(void**)>("cuCtxGetCurrent");
    int (*set_current_context)(void*) = find_driver_function<int(void*)>("cuCtxSetCurrent");
  };

  static const Driver& get_driver() {
    static const Driver driver;
    return driver;
  }

  int get_attribute(cudaDeviceAttr attribute) const {
    int value;
    check_status(cudaDeviceGetAttribute(&value, attribute, context_.device));
    return value;
  }

  LaunchContext context_;
  void* previous_context_ = nullptr;
  bool has_switched_;
};

// Returns the block's dynamic shared memory, of Grid::shared_bytes bytes.
template <typename T>
PYCSX_DEVICE T* get_shared_memory() {
  extern __shared__ __align__(16) unsigned char dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

}  // namespace pycsx
