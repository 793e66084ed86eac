// The module, and its exceptions.
#include "bindings.hpp"

namespace onnxgrad::python {
namespace {

void translate(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A message may quote a name from a damaged file, which need not be UTF-8.
    const std::string_view text = error.what();
    const nb::object message =
        nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
    PyErr_SetObject(static_cast<PyObject*>(type), message.ptr());
  } catch (const std::bad_alloc&) {
    PyErr_SetString(static_cast<PyObject*>(type), "out of memory");
  }
}

void bind(nb::module_& module) {
  // Tracebacks that are alive at exit hold objects of ours, which is no leak.
  nb::set_leak_warnings(false);
  PyObject* error =
      PyErr_NewExceptionWithDoc("onnxgrad.Error", "Any failure of onnxgrad.", nullptr, nullptr);
  module.attr("Error") = nb::handle(error);
  nb::register_exception_translator(translate, error);
  const nb::tuple bases = nb::make_tuple(nb::handle(error), nb::handle(PyExc_KeyError));
  module.attr("UnknownName") = nb::steal(PyErr_NewExceptionWithDoc(
      "onnxgrad.UnknownName", "A name that is not a weight's.", bases.ptr(), nullptr));

  module.attr("__version__") = version();
  define(module, "set_threads", set_threads, "Sets the number of threads.",
         {{"count", "int", "0 restores the default."}}, "None", "count"_a);
  define(module, "get_threads", get_threads,
         "The number of threads. By default, the cores that the process may use.", {}, "int");
  define(module, "instruction_set", instruction_set,
         "The instruction set that kernels use, such as avx2.", {}, "str");
  bind_model(module);
  bind_operators(module);
  bind_options(module);
  bind_trainer(module);
  nb::list names;
  for (const nb::handle name : module.attr("__dict__")) {
    if (!nb::cast<std::string>(name).starts_with('_')) names.append(name);
  }
  names.append("__version__");
  module.attr("__all__") = names;
}

}  // namespace
}  // namespace onnxgrad::python

NB_MODULE(_core, module) { onnxgrad::python::bind(module); }  // NOLINT
