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
#include "onnxgrad/operators.hpp"
#include "onnxgrad/threads.hpp"
#include "onnxgrad/trainer.hpp"
#include "options/schema.hpp"

namespace onnxgrad::python {

namespace nb = nanobind;
using namespace nb::literals;

void bind_model(nb::module_& module);
void bind_text(nb::module_& module, nb::class_<Model>& model);
void bind_operators(nb::module_& module);
void bind_options(nb::module_& module);
void bind_trainer(nb::module_& module);

Model load_any(nb::handle source, const LoadOptions& options);
/// For pickle, and so for copy and deepcopy.
nb::tuple to_state(const Model& model);
Model from_state(const nb::tuple& state);

// Types as signatures spell them.
inline const std::string kPathType = "str | os.PathLike[str]";
inline const std::string kBatchType = "Mapping[str, ArrayLike | SupportsDLPack]";
inline const std::string kArraysType = "dict[str, NDArray[Any]]";
inline const std::string kFileType = kPathType + " | Dataset";
inline const std::string kDataType =
    kBatchType + " | " + kFileType + " | tuple[Any, ...] | ArrayLike | Iterable[Any]";
inline const std::string kModelType = kPathType + " | bytes | SupportsSerialize";

/// One argument of a function, as `help` and the stub show it.
struct Parameter {
  std::string name, type, help;
  std::string fallback{};  // Its default as Python source, or empty if it must be given.
  bool is_positional = fallback.empty();
};
using Parameters = std::vector<Parameter>;
Parameter parameter_of(const Option& option);
/// `own`, and then a keyword for each member that `Options` describes.
template <class Options>
Parameters with_keywords(Parameters own) {
  Options defaults{};
  for (const Field& field : fields_of(defaults)) own.push_back(parameter_of(field));
  return own;
}
std::string signature_of(const std::string& name, const Parameters& parameters,
                         const std::string& result, bool is_method);
/// With a section "Args:".
std::string docstring_of(const std::string& summary, const Parameters& parameters);

/// Binds a function or a method, with its true types and its documented arguments. `extra` are
/// nanobind's own annotations of those.
template <class Scope, class Function, class... Extra>
void define(Scope& scope, const char* name, Function&& function, const std::string& summary,
            const Parameters& parameters, const std::string& result, const Extra&... extra) {
  const std::string signature =
      signature_of(name, parameters, result, !std::is_same_v<Scope, nb::module_>);
  scope.def(name, std::forward<Function>(function), extra..., nb::sig(signature.c_str()),
            docstring_of(summary, parameters).c_str());
}
template <class Scope, class Getter, class... Extra>
void define_property(Scope& scope, const char* name, Getter&& getter, const char* summary,
                     const std::string& type, const Extra&... extra) {
  scope.def_prop_ro(name, std::forward<Getter>(getter), extra...,
                    nb::sig(signature_of(name, {}, type, true).c_str()), summary);
}

/// Converts a Python object to the option's type, and checks it.
OptionValue to_value(const Option& option, nb::handle object);
/// What is unset is None, and a list is a tuple.
nb::object to_object(const Option& option, const OptionValue& value);
/// Sets the fields that `keywords` name. Any other keyword is a TypeError of the function `call`.
void set_keywords(const std::vector<Field>& fields, const nb::kwargs& keywords, const char* call);

// Conversions from instances of the option classes. Each also takes any shorthand for one, such as
// a name.
Optimizer to_optimizer(nb::handle object);
Loss to_loss(nb::handle object);
LossScale to_loss_scale(nb::handle object);
LoRA to_lora(nb::handle object);
/// A Dataset, or a path.
Dataset to_dataset(nb::handle object);
bool is_dataset(nb::handle object);
/// Any data. The result is used without the GIL, and the caller keeps `data` alive.
Data to_data(nb::handle data, const Model& model);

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
