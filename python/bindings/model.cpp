// Model, and its weights as a mapping.
#include <mutex>

#include "bindings.hpp"
#include "core/fail.hpp"

namespace onnxgrad::python {
namespace {

struct Weights {
  Model model;
  bool only_parameters;

  std::vector<std::string> names() const {
    return without_gil(
        [&] { return only_parameters ? model.parameter_names() : model.state_names(); });
  }

  bool has(nb::handle key) const {
    return nb::isinstance<nb::str>(key) &&
           std::ranges::count(names(), nb::cast<std::string>(key)) != 0;
  }

  void require(nb::handle key) const {
    if (has(key)) return;
    const std::string message = fmt::format(
        "{} is not in the model's {}: {}", nb::repr(key).c_str(),
        only_parameters ? "parameters" : "state", choices_for(nb::str(key).c_str(), names()));
    PyErr_SetString(nb::module_::import_("onnxgrad._core").attr("UnknownName").ptr(),
                    message.c_str());
    throw nb::python_error();
  }

  nb::object get(nb::handle key) const {
    require(key);
    const auto name = nb::cast<std::string>(key);
    return to_array(without_gil([&] { return model.get(name); }));
  }

  void update(nb::handle values) {
    const Tensors tensors = to_tensors(values, "the new weights");
    for (const auto& entry : tensors) require(nb::cast(entry.first));
    without_gil([&] { model.set(tensors); });
  }
};

void bind_weights(nb::module_& module) {
  auto type =
      nb::class_<Weights>(module, "Weights", "A model's weights by name. Reading one gives a copy.")
          .def("__len__", [](const Weights& self) { return self.names().size(); })
          .def("__iter__", [](const Weights& self) { return nb::iter(nb::cast(self.names())); })
          .def("__contains__", &Weights::has)
          .def("__getitem__", &Weights::get)
          .def("__setitem__",
               [](Weights& self, nb::handle key, nb::handle value) {
                 nb::dict one;
                 one[key] = value;
                 self.update(one);
               })
          .def("update", &Weights::update, "values"_a, "Replaces all of these, or none.")
          .def("__repr__", [](const Weights& self) {
            return fmt::format("<Weights {}>", quoted_list(self.names()));
          });
  const nb::object mapping = nb::module_::import_("collections.abc").attr("Mapping");
  for (const char* name : {"keys", "values", "items", "get"}) type.attr(name) = mapping.attr(name);
  mapping.attr("register")(type);
}

/// Lists that are given for sequences become their elements, and None for an optional nothing.
Tensors to_elements(const std::vector<ValueInfo>& declared, nb::handle mapping, const char* what) {
  const auto is_plain = [](const ValueInfo& info) {
    return !info.is_sequence && !info.is_optional;
  };
  if (std::ranges::all_of(declared, is_plain) || !nb::hasattr(mapping, "keys"))
    return to_tensors(mapping, what);
  nb::dict spread;
  spread.update(mapping);
  for (const ValueInfo& info : declared) {
    if (is_plain(info) || !spread.contains(info.name.c_str())) continue;
    const nb::object given = spread[info.name.c_str()];
    const bool is_list =
        info.is_sequence && (nb::isinstance<nb::list>(given) || nb::isinstance<nb::tuple>(given));
    if (is_list || given.is_none()) nb::del(spread[info.name.c_str()]);
    for (size_t i = 0; is_list && i < nb::len(given); ++i)
      spread[fmt::format("{}[{}]", info.name, i).c_str()] = given[i];
  }
  return to_tensors(spread, what);
}

nb::dict run(Model& model, nb::handle inputs, nb::handle outputs) {
  const Tensors given = to_elements(model.inputs(), inputs, "the inputs");
  std::vector<std::string> names = to_names(outputs, "outputs");
  const Tensors results = without_gil([&] { return model.run(given, names); });
  if (names.empty()) {
    for (const ValueInfo& output : model.outputs()) names.push_back(output.name);
  }
  nb::dict found;
  for (const std::string& name : names) {
    if (results.contains(name)) {
      found[nb::cast(name)] = to_array(results.at(name));
      continue;
    }
    nb::list elements;
    const auto next = [&] { return fmt::format("{}[{}]", name, elements.size()); };
    while (results.contains(next())) elements.append(to_array(results.at(next())));
    const auto is_optional = [&](const ValueInfo& info) {
      return info.name == name && info.is_optional;
    };
    found[nb::cast(name)] =
        nb::len(elements) == 0 && std::ranges::any_of(model.outputs(), is_optional)
            ? nb::object(nb::none())
            : nb::object(elements);
  }
  return found;
}

nb::dict vjp(Model& model, nb::handle inputs, nb::handle output_gradients, nb::handle wrt) {
  const Tensors given = to_elements(model.inputs(), inputs, "the inputs");
  const Tensors gradients = to_elements(model.outputs(), output_gradients, "the output gradients");
  const std::vector<std::string> names =
      wrt.is_none() ? Weights{model, true}.names() : to_names(wrt, "wrt");
  return to_dict(without_gil([&] { return model.vjp(given, gradients, names); }), names);
}

nb::object read(const Model& model, nb::handle data, int64_t batch_size,
                const std::optional<std::string>& labels) {
  const Dataset dataset = to_dataset(data);
  const NextBatch next =
      without_gil([&] { return model.read(dataset, batch_size, labels.value_or("")); });
  const auto give = [next, turn = std::make_shared<std::mutex>()]() -> nb::object {
    const std::optional<Tensors> batch = without_gil([&] {
      const std::lock_guard lock(*turn);
      return next();
    });
    if (!batch) return nb::none();
    nb::dict arrays;
    for (const auto& [name, tensor] : *batch) {
      if (tensor.defined()) arrays[nb::cast(name)] = to_array(tensor);
    }
    return arrays;
  };
  return nb::module_::import_("builtins").attr("iter")(nb::cpp_function(give), nb::none());
}

}  // namespace

Model load_any(nb::handle source, const std::string& device, nb::handle conv, bool tf32,
               nb::handle class_names) {
  LoadOptions options{device, {}, tf32, to_names(class_names, "class_names")};
  if (!conv.is_none()) {
    if (!nb::hasattr(conv, "items"))
      fail("conv must map options to values, but is of type {}", kind_of(conv));
    for (const nb::handle item : conv.attr("items")())
      options.conv.set(nb::str(item[0]).c_str(), nb::str(item[1]).c_str());
  }
  if (is_path(source)) {
    const std::filesystem::path path = to_path(source);
    return without_gil([&] { return load(path, options); });
  }
  const bool is_proto = nb::hasattr(source, "SerializeToString");
  if (!is_proto && PyObject_CheckBuffer(source.ptr()) == 0) {
    fail("a model must be a path, bytes or an onnx.ModelProto, but is of type {}", kind_of(source));
  }
  const nb::bytes bytes(is_proto ? source.attr("SerializeToString")() : source);
  const std::string_view contents(bytes.c_str(), bytes.size());
  return without_gil([&] { return load_bytes(contents, options); });
}

void bind_model(nb::module_& module) {
  bind_weights(module);
  nb::class_<ValueInfo>(module, "ValueInfo", "What the file declares about an input or output.")
      .def_ro("name", &ValueInfo::name)
      .def_prop_ro("dtype", [](const ValueInfo& self) { return to_numpy_dtype(self.dtype); })
      .def_ro("shape", &ValueInfo::shape)
      .def("__repr__", [](const ValueInfo& self) {
        return fmt::format("<{}: {}>", self.name, to_string(self));
      });

  nb::class_<Model> type(module, "Model", "An ONNX model and its weights.");
  for (const bool only_parameters : {true, false}) {
    type.def_prop_rw(
        only_parameters ? "parameters" : "state",
        [only_parameters](const Model& self) {
          return Weights{self, only_parameters};
        },
        [only_parameters](const Model& self, nb::handle values) {
          Weights{self, only_parameters}.update(values);
        });
  }
  type.def_prop_ro("inputs", [](const Model& self) { return self.inputs(); })
      .def_prop_ro("outputs", [](const Model& self) { return self.outputs(); })
      .def("run", run, "inputs"_a.none(), nb::kw_only(), "outputs"_a = nb::none(),
           "Runs the graph exactly as the file says. `outputs` may name any tensors.")
      .def("vjp", vjp, "inputs"_a.none(), "output_gradients"_a.none(), nb::kw_only(),
           "wrt"_a = nb::none(),
           "The gradients of `run` for float inputs and initializers, by default the parameters.")
      .def(
          "tie",
          [](Model& self, const std::string& kept, const std::string& copy) {
            without_gil([&] { self.tie(kept, copy); });
          },
          "kept"_a, "copy"_a, "Makes one weight of two that are equal, or each other's transpose.")
      .def("replace_head", &Model::replace_head, "classes"_a, nb::kw_only(), "seed"_a = 0,
           nb::call_guard<nb::gil_scoped_release>(),
           "Gives the last layer new weights, for that many classes.")
      .def_prop_ro("class_names", &Model::class_names, nb::call_guard<nb::gil_scoped_release>(),
                   "In the order of its outputs, if it was trained on named classes.")
      .def(
          "fit_head",
          [](Model& self, nb::handle data, uint64_t seed) {
            const Dataset dataset = to_dataset(data);
            return without_gil([&] { return self.fit_head(dataset, seed); });
          },
          "data"_a.none(), nb::kw_only(), "seed"_a = 0,
          "Gives it the head that the data needs, if it lacks that. Returns the number of outputs "
          "if so, and else 0.")
      .def("read", read, "data"_a.none(), nb::kw_only(), "batch_size"_a = 64,
           "labels"_a = nb::none(),
           "One pass over the data in its own order, as this model takes it. With a key for them, "
           "the batches have labels too.")
      .def(
          "save",
          [](const Model& self, nb::handle path) {
            const std::filesystem::path target = to_path(path);
            without_gil([&] { self.save(target); });
          },
          "path"_a.none(), "Writes the same graph with today's weights.")
      .def(
          "to_bytes",
          [](const Model& self) {
            const std::string bytes = without_gil([&] { return self.to_bytes(); });
            return nb::bytes(bytes.data(), bytes.size());
          },
          "What `save` would write.");
  module.def(
      "operators",
      [] {
        nb::dict all;
        for (const auto& [name, has_gradient] : operators()) all[name.c_str()] = has_gradient;
        return all;
      },
      "Each operator that can be lowered, and whether a gradient passes through it.");
  module.def("load", load_any, "model"_a.none(), nb::kw_only(), "device"_a = "cpu",
             "conv"_a = nb::none(), "tf32"_a = false, "class_names"_a = nb::none(),
             "Loads a path, bytes or an onnx.ModelProto.");
}

}  // namespace onnxgrad::python
