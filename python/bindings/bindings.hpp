// What the parts of the Python module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "core/interrupt.hpp"
#include "onnxgrad/onnxgrad.hpp"

namespace onnxgrad::python {

namespace nb = nanobind;
using namespace nb::literals;

void bind_model(nb::module_& module);
void bind_operators(nb::module_& module);
void bind_optimizers(nb::module_& module);
void bind_options(nb::module_& module);
void bind_trainer(nb::module_& module);

Model load_any(nb::handle source, const std::string& device, nb::handle conv, bool tf32,
               nb::handle class_names = nb::none());

/// Shares the array's memory, and keeps it alive.
Tensor to_tensor(nb::handle array, const std::string& name);
/// With `lenient`, what is not an array becomes an undefined tensor, which fails only if it is
/// used.
Tensors to_tensors(nb::handle mapping, const char* what, bool lenient = false);
nb::object to_array(const Tensor& tensor);
nb::object to_numpy_dtype(DType dtype);
/// A dict with `order`'s keys.
nb::dict to_dict(const Tensors& tensors, const std::vector<std::string>& order);

bool is_path(nb::handle object);
std::filesystem::path to_path(nb::handle object);
/// A Dataset, or a path.
Dataset to_dataset(nb::handle object);
/// None, one string, or several.
std::vector<std::string> to_names(nb::handle object, const char* what);
std::string kind_of(nb::handle object);

/// Raises what Python's handlers of pending signals raise. The caller does not hold the GIL.
void raise_signals();

template <class Work>
auto without_gil(const Work& work) {
  const InterruptScope interrupts(raise_signals);
  const nb::gil_scoped_release released;
  return work();
}

}  // namespace onnxgrad::python
