#include "core/cpu/parallel.h"
#include "core/cpu/team.h"
#include "message_passing_grad/backward.h"

namespace pycsx {

template <typename T>
void message_step_backward(const MessageGradientParams<T>& params, const LaunchContext& context) {
  const int64_t bytes = 3 * params.batch * SignalState<T>::size(params.scheme) * sizeof(T);
  parallel_for(select_thread_count(context, bytes), params.batch,
               [&](int64_t signal, int) { run_signal_step_backward<SimdTeam>(params, signal); });
}

template void message_step_backward(const MessageGradientParams<float>&, const LaunchContext&);
template void message_step_backward(const MessageGradientParams<double>&, const LaunchContext&);

}  // namespace pycsx
