// Runs the forward or backward pass of one tile with all threads of a block.
#pragma once

#include "conv_stack/cuda/spectral.cuh"

namespace pycsx {

// The active rows and spectra are in shared memory if they fit, after one element per warp. kOnChip
// guarantees that at compile time, which makes addressing cheaper. The activations saved for the
// backward pass and the gradient sums are always in the global workspace.
template <typename T, bool kOnChip>
class TileExecutor {
 public:
  PYCSX_DEVICE TileExecutor(const StackLayout& plan, const ConvStackParams<T>& params,
                            int64_t signal, int64_t tile_index)
      : plan_(plan),
        stack_(plan.stack),
        params_(params),
        signal_(signal),
        tile_index_(tile_index),
        origin_(stack_.span(tile_index_, 0).begin) {}

  PYCSX_DEVICE void forward() const {
    const auto level = [&](int l) { return rows(l, fast_memory() + plan_.rows_offsets[l % 2]); };
    compute_activations(level, stack_.depth);
    for_each_stored(params_.out, level(stack_.depth), stack_.unfold, params_.output_normalization,
                    [](T& stored, T value, Normalization<T> norm) {
                      stored = value * norm.scale + norm.offset;
                    });
  }

  PYCSX_DEVICE void backward() const {
    const int depth = stack_.depth;
    // The last level aliases a gradient buffer, and is read before that buffer is written.
    const auto level = [&](int l) {
      return rows(l, l < depth ? global_memory() + stack_.layers[l].level_offset
                               : fast_memory() + plan_.rows_offsets[(l + 1) % 2]);
    };
    const auto gradient = [&](int l) { return rows(l, fast_memory() + plan_.rows_offsets[l % 2]); };
    compute_activations(level, stack_.layers[depth - 1].slope == 1 ? depth - 1 : depth);
    for_each_stored(params_.grad_out, gradient(depth), stack_.unfold, params_.output_normalization,
                    [](T stored, T& value, Normalization<T> norm) { value = stored * norm.scale; });
    const bool needs_weight_grad = params_.grad_weight[0];
    for (int l = depth - 1; l >= 0; --l) {
      const Layer& layer = stack_.layers[l];
      const bool needs_input_grad = l > 0 || params_.grad_x;
      double* sums = reinterpret_cast<double*>(global_memory() + layer.sums_offset);
      backpropagate_activation(level(l + 1), layer.slope, gradient(l + 1),
                               sums + layer.weight_count());
      __syncthreads();
      if (layer.is_spectral()) {
        T* spectral_sums =
            needs_weight_grad ? global_memory() + layer.spectral_sums_offset : nullptr;
        make_spectral_layer(l).backward(level(l), gradient(l + 1), spectral_sums, needs_input_grad,
                                        gradient(l));
      } else {
        if (needs_weight_grad) correlate_direct(layer, level(l), gradient(l + 1), sums);
        if (needs_input_grad) convolve_direct(filters(l).adjoint(), gradient(l + 1), gradient(l));
      }
      __syncthreads();
    }
    if (!params_.grad_x) return;
    // At most two tiles add to an element that starts at zero, so the sum does not depend on their
    // order.
    const bool tiles_overlap = stack_.tile_length < stack_.length;
    for_each_stored(params_.grad_x, gradient(0), stack_.fold, params_.input_normalization,
                    [&](T& stored, T value, Normalization<T> norm) {
                      tiles_overlap ? void(atomicAdd(&stored, value / norm.scale))
                                    : void(stored = value / norm.scale);
                    });
  }

 private:
  PYCSX_DEVICE T* global_memory() const {
    return params_.workspace + plan_.shared_size + blockIdx.x * plan_.worker_size;
  }
  PYCSX_DEVICE T* fast_memory() const {
    return kOnChip || plan_.on_chip_size ? get_shared_memory<T>() + kWarpSize : global_memory();
  }

  PYCSX_DEVICE Rows<T> rows(int level, T* data) const {
    const Span span = stack_.span(tile_index_, level);
    return {data, int(stack_.channels(level)), int(plan_.pitch), int(span.begin - origin_),
            int(span.size())};
  }
  PYCSX_DEVICE Filters<T> filters(int l) const {
    return Filters<T>::from_layer(stack_.layers[l], params_.weight[l], params_.bias[l]);
  }
  PYCSX_DEVICE SpectralLayer<T> make_spectral_layer(int l) const {
    return {stack_.layers[l], params_.workspace, fast_memory() + plan_.spectra_offsets[0],
            fast_memory() + plan_.spectra_offsets[1], get_shared_memory<T>()};
  }

  // Calls body(stored, value, normalization) for each element of `rows` and the corresponding
  // element of `array`, then synchronizes the block.
  template <typename Pointer, typename F>
  PYCSX_DEVICE void for_each_stored(Pointer array, const Rows<T>& rows, int fold,
                                    const Normalization<T>* table, F&& body) const {
    array += signal_ * rows.channels * stack_.length + (origin_ + rows.begin) * fold;
    for_each_element(rows.channels / fold, rows.size * fold, [&](int c, int j) {
      body(array[c * stack_.length * fold + j], rows.at(c * fold + j % fold, rows.begin + j / fold),
           get_normalization(table, c));
    });
    __syncthreads();
  }

  // Computes levels 0 to `last_level`.
  template <typename Level>
  PYCSX_DEVICE void compute_activations(Level&& level, int last_level) const {
    for_each_stored(params_.x, level(0), stack_.fold, params_.input_normalization,
                    [](T stored, T& value, Normalization<T> norm) {
                      value = (stored - norm.offset) / norm.scale;
                    });
    for (int l = 0; l < last_level; ++l) {
      if (stack_.layers[l].is_spectral()) {
        make_spectral_layer(l).forward(filters(l), level(l), level(l + 1));
      } else {
        convolve_direct(filters(l), level(l), level(l + 1));
      }
      __syncthreads();
    }
  }

  // Converts the gradient of a layer's output to that of its pre-activation, and adds each
  // channel's sum to `bias_sums`.
  PYCSX_DEVICE void backpropagate_activation(const Rows<T>& out, T slope, const Rows<T>& grad,
                                             double* bias_sums) const {
    for (int c = get_warp_index(); c < grad.channels; c += get_warp_count()) {
      T total = 0;
      for (int t = grad.begin + get_lane_index(); t < grad.begin + grad.size; t += kWarpSize) {
        if (slope != 1 && !(out.at(c, t) > 0)) grad.at(c, t) *= slope;
        total += grad.at(c, t);
      }
      total = warp_sum(total);
      if (get_lane_index() == 0) bias_sums[c] += total;
    }
  }

  const StackLayout& plan_;
  const Stack& stack_;
  const ConvStackParams<T>& params_;
  int64_t signal_, tile_index_, origin_;
};

}  // namespace pycsx
