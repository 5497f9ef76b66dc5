#include "core/bindings.h"

#include "program/params.h"

namespace pycsx {

// The objects that some dictionaries hold. Comparing them in Python takes as long as a small model.
class DictSnapshot {
 public:
  // The caller keeps the values alive, so that their addresses stay unique.
  explicit DictSnapshot(const py::list& dicts) {
    for (py::handle dict : dicts) {
      for (auto item : dict.cast<py::dict>()) values_.push_back(item.second.ptr());
      values_.push_back(nullptr);
    }
  }

  bool matches(const py::list& dicts) const {
    auto expected = values_.begin();
    for (py::handle dict : dicts) {
      PyObject* value = nullptr;
      for (Py_ssize_t position = 0; expected != values_.end();) {
        if (!PyDict_Next(dict.ptr(), &position, nullptr, &value)) value = nullptr;
        if (value != *expected++) return false;
        if (!value) break;
      }
    }
    return expected == values_.end();
  }

 private:
  std::vector<PyObject*> values_;
};

inline void bind_program_class(py::module_& module) {
  py::class_<Program>(module, "Program", py::module_local())
      .def(py::init())
      .def("get_address", [](Program& program) { return reinterpret_cast<uintptr_t>(&program); })
      .def("add_guard", &Program::add_guard)
      .def("repeat_step",
           [](Program& program, size_t index) { program.steps.push_back(program.steps.at(index)); })
      .def_readwrite("input_size", &Program::input_size)
      .def_readwrite("output", &Program::output)
      .def_readwrite("output_size", &Program::output_size)
      .def_readwrite("workspace_size", &Program::workspace_size)
      .def_readwrite("score", &Program::score)
      .def_readwrite("max_score", &Program::max_score);
  py::class_<DictSnapshot>(module, "DictSnapshot", py::module_local())
      .def(py::init<const py::list&>())
      .def("matches", &DictSnapshot::matches);
  module.attr("VECTOR_PADDING") = kVectorPadding;
  module.attr("GUARD_FAILED") = kGuardFailed;
}

template <typename T>
void bind_program(py::module_& module) {
  bind_kernel(module, "add_sum_step", add_sum_step<T>,
              {PYCSX_FIELD(program), PYCSX_FIELD(source), PYCSX_FIELD(addend), PYCSX_FIELD(target),
               PYCSX_FIELD(size), PYCSX_FIELD(constant), PYCSX_FIELD(applies_sigmoid)});
  bind_kernel(module, "add_product_step", add_product_step<T>,
              {PYCSX_FIELD(program), PYCSX_FIELD(source), PYCSX_FIELD(target), PYCSX_FIELD(rows),
               PYCSX_FIELD(inner), PYCSX_FIELD(count), PYCSX_FIELD(matrix), PYCSX_FIELD(constant)});
  bind_kernel(module, "add_norm_ratio_step", add_norm_ratio_step<T>,
              {PYCSX_FIELD(program), PYCSX_FIELD(numerator), PYCSX_FIELD(numerator_size),
               PYCSX_FIELD(denominator), PYCSX_FIELD(denominator_size), PYCSX_FIELD(target),
               PYCSX_FIELD(is_l1)});
  bind_kernel(module, "add_gather_step", add_gather_step<T>,
              {PYCSX_FIELD(program), PYCSX_FIELD(target), PYCSX_FIELD(size), PYCSX_FIELD(indices),
               PYCSX_FIELD(subtracted_indices), PYCSX_FIELD(factor), PYCSX_FIELD(accumulates)});
  bind_kernel(
      module, "add_image_convolution_step", add_image_convolution_step<T>,
      {PYCSX_FIELD(program), PYCSX_FIELD(source), PYCSX_FIELD(in_channels), PYCSX_FIELD(in_height),
       PYCSX_FIELD(in_width), PYCSX_FIELD(in_pitch), PYCSX_FIELD(target), PYCSX_FIELD(out_channels),
       PYCSX_FIELD(out_height), PYCSX_FIELD(out_width), PYCSX_FIELD(out_pitch), PYCSX_FIELD(taps),
       PYCSX_FIELD(origin), PYCSX_FIELD(is_winograd), PYCSX_FIELD(matrices), PYCSX_FIELD(slope),
       PYCSX_FIELD(accumulates)});
  bind_kernel(
      module, "add_refine_step", add_refine_step<T>,
      {PYCSX_FIELD(program), PYCSX_FIELD(coarse_source), PYCSX_FIELD(detail_source),
       PYCSX_FIELD(target), PYCSX_FIELD(window_indices), PYCSX_FIELD(first_weights),
       PYCSX_FIELD(middle_weights), PYCSX_FIELD(last_weights), PYCSX_FIELD(matrix),
       PYCSX_FIELD(backprojections), PYCSX_FIELD(n), PYCSX_FIELD(m), PYCSX_FIELD(window_length),
       PYCSX_FIELD(window_count), PYCSX_FIELD(hidden_width), PYCSX_FIELD(stage_count)});
  bind_kernel(module, "add_convolution_step", add_convolution_step<T>,
              {PYCSX_FIELD(program), PYCSX_FIELD(source), PYCSX_FIELD(target), PYCSX_FIELD(length),
               PYCSX_FIELD(channels), PYCSX_FIELD(taps), PYCSX_FIELD(slopes),
               PYCSX_FIELD(parameters), PYCSX_FIELD(input_indices), PYCSX_FIELD(output_indices),
               PYCSX_FIELD(input_units), PYCSX_FIELD(output_units)});
  bind_kernel(module, "add_message_passing_step", add_message_passing_step<T>,
              {PYCSX_FIELD(program), PYCSX_FIELD(scheme), PYCSX_FIELD(source), PYCSX_FIELD(target),
               PYCSX_FIELD(variance), PYCSX_FIELD(unprojected), PYCSX_FIELD(unprojected_size),
               PYCSX_FIELD(iteration_count), PYCSX_FIELD(columns), PYCSX_FIELD(backprojections),
               PYCSX_FIELD(has_per_iteration_backprojections), PYCSX_FIELD(couplings),
               PYCSX_FIELD(output_scales)});
  bind_kernel(
      module, "add_interval_step", add_interval_step<T>,
      {PYCSX_FIELD(program), PYCSX_FIELD(predictor), PYCSX_FIELD(estimate),
       PYCSX_FIELD(coefficients), PYCSX_FIELD(target), PYCSX_FIELD(y_size), PYCSX_FIELD(matrix)});
  bind_kernel(module, "run_program", run_program<T>,
              {PYCSX_FIELD(program), PYCSX_FIELD(x), PYCSX_FIELD(out), PYCSX_FIELD(batch)});
}

const OpRegistration kProgramOp(bind_program<float>, bind_program<double>, bind_program_class);

}  // namespace pycsx
