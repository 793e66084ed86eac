// Binds Model, and the mapping through which Python reads and writes its weights.
#include <mutex>
#include <span>

#include "bindings.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "onnxgrad/model_copy.hpp"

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
    // Writing into a copy would change nothing, so it raises.
    nb::object array = to_array(without_gil([&] { return model.get(name); }));
    array.attr("setflags")("write"_a = false);
    return array;
  }

  void update(nb::handle values) {
    const Tensors tensors = to_tensors(values, "the new weights");
    for (const auto& entry : tensors) require(nb::cast(entry.first));
    without_gil([&] { model.set(tensors); });
  }
};

void bind_weights(nb::module_& module) {
  nb::class_<Weights> type(module, "Weights",
                           "A model's weights by name. Reading one gives a read-only copy.");
  const Parameter name{"name", "str", "The weight's name."};
  define(
      type, "__len__", [](const Weights& self) { return self.names().size(); },
      "How many there are.", {}, "int");
  define(
      type, "__iter__", [](const Weights& self) { return nb::iter(nb::cast(self.names())); },
      "Their names.", {}, "Iterator[str]");
  define(type, "__getitem__", &Weights::get, "A read-only copy, in the file's shape.", {name},
         "NDArray[Any]");
  define(
      type, "__setitem__",
      [](Weights& self, nb::handle key, nb::handle value) {
        nb::dict one;
        one[key] = value;
        self.update(one);
      },
      "Replaces one.", {name, {"value", "ArrayLike | SupportsDLPack", "Of the same shape."}},
      "None");
  define(type, "update", &Weights::update, "Replaces all of these, or none.",
         {{"values", kBatchType, "New values, by name."}}, "None", "values"_a);
  type.def("__contains__", &Weights::has).def("__repr__", [](const Weights& self) {
    return fmt::format("<Weights {}>", quoted_list(self.names()));
  });
  const nb::object mapping = nb::module_::import_("collections.abc").attr("Mapping");
  for (const char* name : {"keys", "values", "items", "get"}) type.attr(name) = mapping.attr(name);
  mapping.attr("register")(type);
}

/// Flattens a list that is given for a sequence into entries "name[0]", "name[1]" and so on, and
/// drops an optional that is None.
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

Model load_with(nb::handle source, nb::handle conv, const nb::kwargs& keywords) {
  LoadOptions options;
  set_keywords(fields_of(options), keywords, "load");
  if (!conv.is_none()) {
    if (!nb::hasattr(conv, "items"))
      fail("conv must map options to values, but is of type {}", kind_of(conv));
    for (const nb::handle item : conv.attr("items")())
      options.conv.set(nb::str(item[0]).c_str(), nb::str(item[1]).c_str());
  }
  return load_any(source, options);
}

std::string shown(const ValueInfo& info) {
  return printable(fmt::format("{}: {}", info.name, to_string(info)));
}

std::string shown(const std::vector<ValueInfo>& all) {
  constexpr size_t kMostShown = 4;
  std::vector<std::string> texts;
  for (const ValueInfo& info : std::span(all).first(std::min(all.size(), kMostShown)))
    texts.push_back(shown(info));
  if (all.size() > kMostShown) texts.push_back(fmt::format("and {} more", all.size() - kMostShown));
  return fmt::format("({})", fmt::join(texts, ", "));
}

}  // namespace

nb::tuple to_state(const Model& model) {
  const ModelCopy copy = without_gil([&] { return copy_of(model); });
  return nb::make_tuple(nb::bytes(copy.graph.data(), copy.graph.size()),
                        nb::bytes(copy.settings.data(), copy.settings.size()));
}

Model from_state(const nb::tuple& state) {
  const auto part = [&](size_t index) {
    const auto bytes = nb::cast<nb::bytes>(state[index]);
    return std::string(bytes.c_str(), bytes.size());
  };
  const ModelCopy copy{part(0), part(1)};
  return without_gil([&] { return model_from(copy); });
}

Model load_any(nb::handle source, const LoadOptions& options) {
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
  nb::class_<ValueInfo> info(module, "ValueInfo",
                             "What the file declares about an input or output.");
  define_property(
      info, "name", [](const ValueInfo& self) { return self.name; }, "The tensor's name.", "str");
  define_property(
      info, "dtype", [](const ValueInfo& self) { return to_numpy_dtype(self.dtype); },
      "Its element type, if that is declared.", "np.dtype[Any] | None");
  define_property(
      info, "shape", [](const ValueInfo& self) { return self.shape; },
      "Each axis is a size, a name, or None if it is left open.", "list[int | str | None] | None");
  info.def("__repr__", [](const ValueInfo& self) { return fmt::format("<{}>", shown(self)); });

  const nb::call_guard<nb::gil_scoped_release> released;
  nb::class_<Model> type(module, "Model", "An ONNX model and its weights. `load` makes one.");
  for (const bool only_parameters : {true, false}) {
    const char* name = only_parameters ? "parameters" : "state";
    type.def_prop_rw(
        name,
        [only_parameters](const Model& self) {
          return Weights{self, only_parameters};
        },
        [only_parameters](const Model& self, nb::handle values) {
          Weights{self, only_parameters}.update(values);
        },
        nb::for_getter(nb::sig(signature_of(name, {}, "Weights", true).c_str())),
        nb::for_setter(
            nb::sig(signature_of(name, {{"values", kBatchType, ""}}, "None", true).c_str())),
        only_parameters ? "The weights that can be trained."
                        : "The parameters, and all else that training changes.");
  }
  define_property(
      type, "inputs", [](const Model& self) { return self.inputs(); },
      "Without those that are also initializers.", "list[ValueInfo]");
  define_property(
      type, "outputs", [](const Model& self) { return self.outputs(); },
      "As the file declares them.", "list[ValueInfo]");
  define_property(
      type, "class_names", &Model::class_names,
      "In the order of its outputs, if the file names them or it was trained on named classes.",
      "list[str]", released);
  const Parameter inputs{"inputs", kBatchType, "An array for each input."};
  const Parameter seed{"seed", "int", "Fixes the new weights.", "0"};
  const Parameter data{"data", kFileType, "A file or a folder."};
  define(type, "run", run, "Runs the graph exactly as the file says.",
         {inputs,
          {"outputs", "str | Sequence[str] | None",
           "Any tensors, by name. By default, the model's outputs.", "None"}},
         kArraysType, "inputs"_a.none(), nb::kw_only(), "outputs"_a = nb::none());
  define(type, "vjp", vjp, "The gradients of `run`, as a vector-Jacobian product.",
         {inputs,
          {"output_gradients", kBatchType, "The gradients that arrive at the named tensors."},
          {"wrt", "str | Sequence[str] | None",
           "Float inputs and initializers. By default, the parameters.", "None"}},
         kArraysType, "inputs"_a.none(), "output_gradients"_a.none(), nb::kw_only(),
         "wrt"_a = nb::none());
  define(
      type, "tie",
      [](Model& self, const std::string& kept, const std::string& copy) {
        without_gil([&] { self.tie(kept, copy); });
      },
      "Makes one weight of two that are equal, or each other's transpose.",
      {{"kept", "str", "The one that is trained."},
       {"copy", "str", "The one that is then computed from it."}},
      "None", "kept"_a, "copy"_a);
  define(type, "replace_head", &Model::replace_head,
         "Gives the last layer new weights, or puts a pooled head on a backbone.",
         {{"classes", "int", "How many outputs it gets."}, seed}, "None", "classes"_a,
         nb::kw_only(), "seed"_a = 0, released);
  define(
      type, "fit_head",
      [](Model& self, nb::handle given, uint64_t key) {
        const Dataset dataset = to_dataset(given);
        return without_gil([&] { return self.fit_head(dataset, key); });
      },
      "Gives it the head that the data needs, if it lacks that. Returns the number of outputs if "
      "so, and else 0.",
      {data, seed}, "int", "data"_a.none(), nb::kw_only(), "seed"_a = 0);
  define(type, "read", read,
         "One pass over the data in its own order, in batches as this model takes them.",
         {data,
          {"batch_size", "int", "The samples in a batch.", "64"},
          {"labels", "str | None", "With a key for them, the batches have labels too.", "None"}},
         "Iterator[" + kArraysType + "]", "data"_a.none(), nb::kw_only(), "batch_size"_a = 64,
         "labels"_a = nb::none());
  define(
      type, "save",
      [](const Model& self, nb::handle path) {
        const std::filesystem::path target = to_path(path);
        without_gil([&] { self.save(target); });
      },
      "Writes the same graph with today's weights.",
      {{"path", kPathType, "An .onnx file, or a folder."}}, "None", "path"_a.none());
  define(
      type, "to_bytes",
      [](const Model& self) {
        const std::string bytes = without_gil([&] { return self.to_bytes(); });
        return nb::bytes(bytes.data(), bytes.size());
      },
      "What `save` would write.", {}, "bytes");
  type.def("__getstate__", to_state).def("__setstate__", [](Model& self, const nb::tuple& state) {
    new (&self) Model(from_state(state));
  });
  bind_text(module, type);
  type.def("__repr__", [](const Model& self) {
    return fmt::format("<Model {} -> {}, with {} parameter tensors>", shown(self.inputs()),
                       shown(self.outputs()), Weights{self, true}.names().size());
  });

  define(
      module, "operators",
      [] {
        nb::dict all;
        for (const auto& [name, has_gradient] : operators()) all[name.c_str()] = has_gradient;
        return all;
      },
      "Each operator that can be lowered, and whether a gradient passes through it.", {},
      "dict[str, bool]");
  define(
      module, "load", load_with, "Loads an ONNX model.",
      with_keywords<LoadOptions>(
          {{"model", kModelType,
            "An .onnx file, a folder that holds one, bytes, or an onnx.ModelProto."},
           {"conv", "Mapping[str, str] | None",
            "\"partials\" is \"float\" or \"half\", and \"algorithm\" is \"auto\" or \"direct\".",
            "None"}}),
      "Model", "model"_a.none(), nb::kw_only(), "conv"_a = nb::none(), "keywords"_a);
}

}  // namespace onnxgrad::python
