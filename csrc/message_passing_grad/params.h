// The reverse mode of `message_step`, for AMP and VAMP with a prior of two Gaussians and tol = 0.
// It gives the gradients of the schedule and the prior, but not that of y.
#pragma once

#include "message_passing/params.h"

namespace pycsx {

template <typename T>
struct MessageGradientParams {
  MessageScheme<T> scheme;
  bool is_denoising;
  int64_t batch;
  int iteration;
  const T *before, *after;  // the memory of `message_step`
  const T* product;         // as that step left it
  // The gradient of `after` on entry, and of `before` on return. For the summary's variance, error,
  // noise, odds and scale, it is with respect to their logarithms, so that it cannot overflow.
  T* adjoint;
  T* gradient;  // of u or x on entry, and of A x or A'u on return
  // Each signal adds to its own row, so that the sums have a fixed order.
  IterationSettings<T>* schedule_gradient;  // (batch, schedule_length)
  T* log_prior_gradient;                    // (batch, 2, 2, n)
};

template <typename T>
PYCSX_KERNEL void message_step_backward(const MessageGradientParams<T>& params,
                                        const LaunchContext& context);

}  // namespace pycsx
