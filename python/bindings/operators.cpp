// Operators that are written in Python.
#include "bindings.hpp"
#include "core/fail.hpp"
#include "core/shape.hpp"

namespace onnxgrad::python {
namespace {

DType to_dtype(nb::handle given) {
  const auto name = nb::cast<std::string>(
      nb::isinstance<nb::str>(given)
          ? nb::borrow(given)
          : nb::object(nb::module_::import_("numpy").attr("dtype")(given).attr("name")));
  if (dtype_named(name) == DType::Undefined) fail("the type {} is not supported", name);
  return dtype_named(name);
}

AttributeValue to_attribute(nb::handle given, const std::string& name) {
  if (nb::isinstance<nb::str>(given)) return nb::cast<std::string>(given);
  if (PyType_Check(given.ptr()) ||
      nb::isinstance(given, nb::module_::import_("numpy").attr("dtype"))) {
    return static_cast<int64_t>(to_dtype(given));
  }
  if (std::vector<std::string> texts; nb::try_cast(given, texts) && !texts.empty()) return texts;
  const Tensor tensor = to_tensor(given, name);
  if (tensor.rank() > 1 || name == "value") return tensor;
  // ONNX has these only as floats, so `alpha=1` must be one.
  const bool is_real = contains(std::array{"alpha", "beta", "bias", "epsilon", "gamma", "lambd",
                                           "lambda", "momentum", "scale"},
                                name);
  if ((is_real || is_float(tensor.dtype())) && tensor.size() > 0) {
    return tensor.rank() == 0 ? AttributeValue(tensor.item()) : tensor.to_vector<double>();
  }
  const std::vector<int64_t> integers = tensor.to_vector<int64_t>();
  return tensor.rank() == 0 ? AttributeValue(integers[0]) : integers;
}

/// Makes `given` a Symbol in the graph of `beside`. An array keeps its type, and Python's own
/// numbers become `dtype`.
Symbol to_symbol(nb::handle given, const Symbol& beside, DType dtype) {
  if (given.is_none()) return {};
  if (nb::isinstance<Symbol>(given)) return nb::cast<Symbol>(given);
  const Tensor tensor = to_tensor(given, "a constant");
  if (nb::hasattr(given, "dtype") || tensor.dtype() == DType::Bool) return beside.constant(tensor);
  const Tensor converted = tensor.astype(dtype);
  if (!is_float(dtype) && converted.to_vector<double>() != tensor.to_vector<double>()) {
    fail("{} does not fit {}", nb::repr(given).c_str(), dtype);
  }
  return beside.constant(converted);
}

/// Whether that input holds indices, axes or sizes.
bool takes_integers(std::string_view op, size_t input) {
  const std::array second{"CumSum",  "Expand", "OneHot", "Reshape",  "Split",
                          "Squeeze", "Tile",   "Trilu",  "Unsqueeze"};
  const bool in_second = contains(second, op) || op.starts_with("Gather") ||
                         op.starts_with("Reduce") || op.starts_with("Scatter");
  return op == "Slice" ? input > 0 : op == "Pad" ? input % 2 == 1 : in_second && input == 1;
}

nb::object call_op(const std::string& op, const nb::args& inputs, const nb::kwargs& attributes) {
  Symbol beside;
  DType dtype = DType::Undefined;  // Of the first Symbol that is data.
  for (size_t i = inputs.size(); i-- > 0;) {
    if (!nb::isinstance<Symbol>(inputs[i])) continue;
    beside = nb::cast<Symbol>(inputs[i]);
    if (!takes_integers(op, i) && (op != "Where" || i > 0)) dtype = beside.dtype();
  }
  if (!beside) fail("{} needs an input that is a Symbol", op);
  if (dtype == DType::Undefined || op == "OneHot") dtype = DType::Float32;
  Symbols symbols;
  for (size_t i = 0; i < inputs.size(); ++i)
    symbols.push_back(to_symbol(inputs[i], beside, takes_integers(op, i) ? DType::Int64 : dtype));
  NodeAttributes values;
  for (const auto& [key, value] : attributes) {
    const auto name = nb::cast<std::string>(key);
    if (name != "outputs" && !value.is_none()) values[name] = to_attribute(value, name);
  }
  if (!attributes.contains("outputs")) return nb::cast(call(op, symbols, values));
  return nb::cast(call_many(op, symbols, nb::cast<size_t>(attributes["outputs"]), values));
}

Symbols call_python(nb::handle function, const Symbols& inputs, const NodeAttributes& attributes) {
  const nb::gil_scoped_acquire held;
  try {
    nb::list arguments;
    for (const Symbol& input : inputs) arguments.append(input ? nb::cast(input) : nb::none());
    nb::dict keywords;
    for (const auto& [name, value] : attributes) {
      keywords[name.c_str()] = std::visit(
          []<class T>(const T& own) {
            if constexpr (std::is_same_v<T, Tensor>) {
              return to_array(own);
            } else {
              return nb::cast(own);
            }
          },
          value);
    }
    const nb::object result = function(*arguments, **keywords);
    if (nb::isinstance<Symbol>(result)) return {nb::cast<Symbol>(result)};
    if (Symbols all; nb::try_cast(result, all)) return all;
    fail("its function must return a Symbol or several, but returned one of type {}",
         kind_of(result));
  } catch (const nb::python_error& error) {
    fail("its function raised {}: {}", kind_of(error.value()), nb::str(error.value()).c_str());
  }
}

void register_python(const std::string& domain, const std::string& name, nb::handle function,
                     int64_t version, nb::handle dtypes) {
  if (PyCallable_Check(function.ptr()) == 0)
    fail("the definition of {} must be callable, but is of type {}", name, kind_of(function));
  OperatorOptions options{version, {}};
  if (!dtypes.is_none()) {
    for (const nb::handle dtype : dtypes) options.dtypes.push_back(to_dtype(dtype));
  }
  // It is never released: the registry outlives the interpreter.
  function.inc_ref();
  register_op(
      domain, name,
      [function](const Symbols& inputs, const NodeAttributes& attributes) {
        return call_python(function, inputs, attributes);
      },
      options);
}

}  // namespace

void bind_operators(nb::module_& module) {
  nb::class_<Symbol> type(module, "Symbol", "A tensor inside an operator's definition.");
  define_property(
      type, "dtype", [](const Symbol& self) { return to_numpy_dtype(self.dtype()); },
      "Its element type.", "np.dtype[Any]");
  define_property(
      type, "shape", [](const Symbol& self) { return nb::tuple(nb::cast(self.shape())); },
      "Its sizes, which are always known.", "tuple[int, ...]");
  const auto binary = [&](const std::string& method, const auto& function) {
    type.def(
        method.c_str(), function,
        nb::sig(
            fmt::format("def {}(self, other: Symbol | ArrayLike, /) -> Symbol", method).c_str()));
  };
  binary("__ne__", [](const Symbol& self, nb::handle other) {
    return call("Not", {call("Equal", {self, to_symbol(other, self, self.dtype())})});
  });
  type.def(
          "__neg__", [](const Symbol& self) { return -self; },
          nb::sig("def __neg__(self) -> Symbol"))
      .def(
          "__abs__", [](const Symbol& self) { return call("Abs", {self}); },
          nb::sig("def __abs__(self) -> Symbol"))
      .def("__repr__",
           [](const Symbol& self) {
             return fmt::format("<Symbol {} {}>", self.dtype(), self.shape());
           })
      .def("__bool__", [](const Symbol& /*self*/) -> bool {
        fail("a Symbol has no truth value: choose with Where");
      });
  type.attr("__array_ufunc__") = nb::none();  // So that an array on the left defers to it.
  for (const auto& [method, op] : {std::pair("add", "Add"),
                                   {"sub", "Sub"},
                                   {"mul", "Mul"},
                                   {"truediv", "Div"},
                                   {"pow", "Pow"},
                                   {"matmul", "MatMul"},
                                   {"eq", "Equal"},
                                   {"lt", "Less"},
                                   {"le", "LessOrEqual"},
                                   {"gt", "Greater"},
                                   {"ge", "GreaterOrEqual"}}) {
    binary(fmt::format("__{}__", method), [name = op](const Symbol& self, nb::handle other) {
      return call(name, {self, to_symbol(other, self, self.dtype())});
    });
    if (std::string_view(method).size() == 2) continue;  // Python reflects a comparison itself.
    binary(fmt::format("__r{}__", method), [name = op](const Symbol& self, nb::handle other) {
      return call(name, {to_symbol(other, self, self.dtype()), self});
    });
  }
  module.def(
      "call", call_op,
      nb::sig(
          "def call(op: str, /, *inputs: Symbol | ArrayLike | None, **attributes: Any) -> Symbol"),
      docstring_of(
          "Applies an ONNX operator, within an operator's definition.",
          {{"op", "", "Its name, such as \"Relu\"."},
           {"inputs", "", "At least one must be a Symbol. None leaves an optional one out."},
           {"attributes", "",
            "The operator's. With `outputs=n`, a list of n Symbols is returned."}})
          .c_str());
  define(module, "register_op", register_python,
         "Adds an operator, whose gradient follows from its definition.",
         {{"domain", "str", "Its domain in ONNX files."},
          {"name", "str", "Its type in ONNX files."},
          {"fn", "Callable[..., Symbol | Sequence[Symbol]]",
           "Gets the inputs as Symbols, and the attributes as keywords."},
          {"version", "int", "The first version of the domain that has this definition.", "1"},
          {"dtypes", "Iterable[DTypeLike] | None",
           "The element types that it takes. By default, any.", "None"}},
         "None", "domain"_a, "name"_a, "fn"_a.none(), nb::kw_only(), "version"_a = 1,
         "dtypes"_a = nb::none());
}

}  // namespace onnxgrad::python
