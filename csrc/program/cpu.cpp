// Runs a program, and defines its steps other than convolutions and gathers.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/cpu/memory.h"
#include "core/cpu/team.h"
#include "matmul/matvec.h"
#include "program/params.h"
#include "refine/stages.h"

namespace pycsx {
namespace {

constexpr int64_t kRoundTileCount = 128;  // for each thread, between two checks for Ctrl-C
constexpr int64_t kTileBytes = 1 << 20;   // of the workspaces of a tile
constexpr int kMaxGuardThreadCount = 4;

// Adds x @ matrix to `out`, skipping the zeros of x. `indices` is scratch space for `inner` values.
template <typename T>
void add_sparse_product(const T* x, const T* matrix, int inner, int64_t pitch, int* indices,
                        T* out) {
  const int count = SimdTeam::select_indices(x, inner, 0, indices, inner);
  SimdTeam::subtract_rows(
      out, out, pitch, count, [=](int k) { return matrix + indices[k] * pitch; },
      [=](int k) { return -x[indices[k]]; });
}

template <typename T>
void run_message_passing(const MessagePassingStepParams<T>& params, T* workspace, T* scratch,
                         const LaunchContext& context) {
  const MessageScheme<T>& scheme = params.scheme;
  const int m = scheme.y_size(), n = scheme.x_size();
  const int64_t m_pitch = round_up(m, kVectorPadding), n_pitch = round_up(n, kVectorPadding);
  T *residual = scratch, *estimate = residual + m_pitch, *memory = estimate + n_pitch;
  int* indices = reinterpret_cast<int*>(memory + SignalState<T>::size(scheme));
  const SignalState<T> state(scheme, memory);
  std::fill_n(estimate, n_pitch + SignalState<T>::size(scheme), T(0));

  const T* y = workspace + params.source;
  const double energy = compute_squared_norm(y, m), scale = std::sqrt(energy / scheme.m),
               inverse = scale > 0 ? 1 / scale : 0;
  SimdTeam::for_each(m, [=](int i) { state.y[i] = y[i] * inverse; });
  if (scheme.out_of_range_dimensions) {
    const double total =
        compute_squared_norm(workspace + params.unprojected, params.unprojected_size);
    state.summary->out_of_range_energy =
        std::fmax(total - energy, total * kEpsilon<T>) * inverse * inverse;
  }
  for (int iteration = 0; iteration < params.iteration_count; ++iteration) {
    std::fill_n(residual, m_pitch, T(0));
    add_sparse_product(state.x, params.columns, n, m_pitch, indices, residual);
    message_step<T>({scheme, false, 1, iteration, memory, residual}, context);
    const int64_t matrix_index = params.has_per_iteration_backprojections * iteration;
    multiply_vector(params.backprojections + matrix_index * n * m_pitch, n, m_pitch, residual,
                    estimate, context.thread_count);
    if (params.couplings) {
      add_sparse_product(state.x, params.couplings + iteration * n * n_pitch, n, n_pitch, indices,
                         estimate);
    }
    message_step<T>({scheme, true, 1, iteration, memory, estimate}, context);
  }
  SimdTeam::for_each(n, [=, x = workspace + params.target, scales = params.output_scales](int j) {
    x[j] = state.x[j] * T(scale) * scales[j];
  });
  workspace[params.variance] = state.summary->variance;
}

}  // namespace

template <typename T>
void add_sum_step(const SumStepParams<T>& params, const LaunchContext&) {
  params.program->template add_step<T>(0, [params](T* workspace, T*, const LaunchContext&) {
    T* target = workspace + params.target;
    const auto add = [&](const T* term) {
      SimdTeam::for_each(params.size, [=](int j) { target[j] += term[j]; });
    };
    add(workspace + params.source);
    if (params.addend >= 0) add(workspace + params.addend);
    if (params.constant) add(params.constant);
    for (int64_t j = 0; params.applies_sigmoid && j < params.size; ++j)
      target[j] = 1 / (1 + std::exp(-target[j]));
  });
}

template <typename T>
void add_product_step(const ProductStepParams<T>& params, const LaunchContext&) {
  const auto layer =
      std::make_shared<const DenseLayer<T>>(params.matrix, params.rows, params.inner);
  params.program->template add_tile_step<T>(
      0, [=](T* workspaces, int64_t pitch, int64_t signal_count, T*, const LaunchContext& context) {
        const auto apply = [&](T* workspace, int64_t in_pitch, int64_t out_pitch, int64_t count) {
          layer->apply({workspace + params.source, in_pitch}, count,
                       {{workspace + params.target, out_pitch},
                        params.constant ? Epilogue::kAdd : Epilogue::kNone,
                        {params.constant, 0}},
                       context.thread_count);
        };
        if (params.count == 1) return apply(workspaces, pitch, pitch, signal_count);
        for (int64_t b = 0; b < signal_count; ++b) {
          apply(workspaces + b * pitch, round_up(params.inner, kVectorPadding),
                round_up(params.rows, kVectorPadding), params.count);
        }
      });
}

template <typename T>
void add_norm_ratio_step(const NormRatioStepParams<T>& params, const LaunchContext&) {
  params.program->template add_step<T>(0, [params](T* workspace, T*, const LaunchContext&) {
    const auto compute_norm = [&](int64_t offset, int64_t size) -> double {
      const T* values = workspace + offset;
      if (!params.is_l1) return compute_squared_norm(values, size);
      return SimdTeam::reduce_sum(size, [=](int j) { return std::abs(values[j]); });
    };
    workspace[params.target] = compute_norm(params.numerator, params.numerator_size) /
                               compute_norm(params.denominator, params.denominator_size);
  });
}

template <typename T>
void add_refine_step(const RefineStepParams<T>& params, const LaunchContext&) {
  const auto stages = std::make_shared<const RefineStages<T>>(params);
  params.program->template add_tile_step<T>(
      stages->scratch_size(), [=](T* workspaces, int64_t pitch, int64_t signal_count, T* scratch,
                                  const LaunchContext& context) {
        const Rows<T> target{workspaces + params.target, pitch};
        for (int64_t b = 0; b < signal_count; ++b)
          std::copy_n(workspaces + b * pitch + params.detail_source, params.n, target[b]);
        stages->run({workspaces + params.coarse_source, pitch}, target, signal_count, scratch,
                    context.thread_count);
      });
}

template <typename T>
void add_message_passing_step(const MessagePassingStepParams<T>& params, const LaunchContext&) {
  const MessageScheme<T>& scheme = params.scheme;
  const int64_t scratch_size =
      SignalState<T>::size(scheme) + scheme.y_size() + 2 * (scheme.x_size() + kVectorPadding);
  params.program->template add_step<T>(
      scratch_size, [params](T* workspace, T* scratch, const LaunchContext& context) {
        run_message_passing(params, workspace, scratch, context);
      });
}

template <typename T>
void add_interval_step(const IntervalStepParams<T>& params, const LaunchContext&) {
  params.program->template add_step<T>(0, [params](T* workspace, T*, const LaunchContext& context) {
    const int64_t n = params.predictor->x_size();
    T *x = workspace + params.target, *scale = x + 3 * n;
    std::copy_n(workspace + params.estimate, n, x);
    auto* summary = reinterpret_cast<IntervalSummary<T>*>(scale + params.predictor->scale_size());
    predict_intervals<T>(
        {params.predictor, 1, params.y_size, workspace, x, workspace + params.coefficients,
         params.matrix, round_up(n, kVectorPadding), nullptr, x + n, x + 2 * n, scale, summary},
        context);
  });
}

template <typename T>
int64_t run_program(const RunProgramParams<T>& params, const LaunchContext& context) {
  const Program& program = *params.program;
  const int64_t batch = params.batch, pitch = program.workspace_size | kVectorPadding,
                max_tile_size =
                    std::clamp<int64_t>(kTileBytes / sizeof(T) / pitch, 1, kMaxTileSignals),
                tile_size = min_i64(max_tile_size, ceil_div(batch, context.thread_count)),
                tile_count = ceil_div(batch, tile_size), guard_count = program.guards.size(),
                size = tile_size * pitch + round_up(program.scratch_bytes, 64) / sizeof(T);
  // Threads share the steps of one large signal. Beside a small one, they check the guards.
  const bool is_large = max_tile_size == 1;
  const int guard_thread_count =
      is_large
          ? 1
          : min_i64(kMaxGuardThreadCount, select_thread_count(context, program.guarded_bytes / 2));
  const int worker_count = max_i64(min_i64(context.thread_count, tile_count), guard_thread_count);
  const LaunchContext step_context{worker_count == 1 ? context.thread_count : 1, 0, 0,
                                   [] { return false; }};
  const Scratch scratch(worker_count * size * sizeof(T));
  prefer_huge_pages(params.out, batch * program.output_size * sizeof(T));

  std::atomic<int64_t> high_score_count{0}, failure{0};
  const auto run_tile = [&](int64_t first, Rows<T> workspaces) {
    const int64_t count = min_i64(tile_size, batch - first);
    for (int64_t b = 0; b < count; ++b) {
      const T* x = params.x + (first + b) * program.input_size;
      std::copy_n(x, program.input_size, workspaces[b]);
      std::fill(workspaces[b] + program.input_size, workspaces[b + 1], T(0));
      if (SimdTeam::reduce_sum(program.input_size, [=](int i) { return x[i] * 0; }) != 0)
        return void(failure = kInputNotFinite);
    }
    for (const Program::Step& step : program.steps)
      step(workspaces[0], pitch, count, workspaces[tile_size], step_context);
    for (int64_t b = 0; b < count; ++b) {
      std::copy_n(workspaces[b] + program.output, program.output_size,
                  params.out + (first + b) * program.output_size);
      if (program.score >= 0 && workspaces[b][program.score] > program.max_score)
        ++high_score_count;
    }
  };
  // The guards follow the first tile, so that other threads check them during a call on one signal,
  // and a large batch stops early if one fails.
  const int64_t task_count = tile_count + guard_count;
  for (int64_t begin = 0, end; begin < task_count && !failure; begin = end) {
    if (begin && context.is_interrupted()) break;
    end =
        min_i64(task_count, begin + guard_count + (is_large ? 4 : kRoundTileCount) * worker_count);
    std::atomic<int64_t> next{begin};
    run_workers(worker_count, [&](int worker) {
      for (int64_t task; !failure && (task = next++) < end;) {
        if (task == 0 || task > guard_count) {
          run_tile(max_i64(0, task - guard_count) * tile_size,
                   {scratch.as<T>() + worker * size, pitch});
        } else if (const Program::Guard& guard = program.guards[task - 1];
                   std::memcmp(guard.actual, guard.expected, guard.bytes)) {
          failure = kGuardFailed;
        }
      }
    });
  }
  return failure ? failure : high_score_count;
}

#define PYCSX_INSTANTIATE(T)                                                              \
  template void add_sum_step(const SumStepParams<T>&, const LaunchContext&);              \
  template void add_product_step(const ProductStepParams<T>&, const LaunchContext&);      \
  template void add_norm_ratio_step(const NormRatioStepParams<T>&, const LaunchContext&); \
  template void add_refine_step(const RefineStepParams<T>&, const LaunchContext&);        \
  template void add_message_passing_step(const MessagePassingStepParams<T>&,              \
                                         const LaunchContext&);                           \
  template void add_interval_step(const IntervalStepParams<T>&, const LaunchContext&);    \
  template int64_t run_program(const RunProgramParams<T>&, const LaunchContext&);
PYCSX_INSTANTIATE(float)
PYCSX_INSTANTIATE(double)

}  // namespace pycsx
