// The classes of options: optimizers, schedules, losses, Dataset, LoRA and AutoLossScale. Each is a
// frozen dataclass that is made from the schema when the module is imported.
#include "bindings.hpp"
#include "core/fail.hpp"
#include "options/settings.hpp"

namespace onnxgrad::python {
namespace {

/// A class's attribute that says what its instances stand for, such as "adamw" or "LoRA".
constexpr const char* kKindAttribute = "_kind";

std::string kind_name_of(nb::handle object) {
  return nb::str(nb::getattr(object.type(), kKindAttribute, nb::str(""))).c_str();
}

/// Null unless it is an instance of one of these.
const Kind* kind_among(const std::vector<const Kind*>& kinds, nb::handle object) {
  const auto found = std::ranges::find(kinds, kind_name_of(object), &Kind::name);
  return found != kinds.end() ? *found : nullptr;
}

template <class Options>
Options members_of(nb::handle object) {
  Options options{};
  for (const Field& field : fields_of(options))
    field.set(to_value(field, object.attr(field.name.c_str())));
  return options;
}

LrSchedule to_schedule(nb::handle object) {
  const std::string kind = kind_name_of(object);
  if (kind == "Cosine") return members_of<Cosine>(object);
  if (kind == "Linear") return members_of<Linear>(object);
  return kind == "Step" ? members_of<StepDecay>(object) : LrSchedule();
}

Groups to_groups(nb::handle given, const Kind& kind) {
  const auto items = [](nb::handle mapping) {
    if (!nb::hasattr(mapping, "items"))
      fail("groups must map patterns to mappings of options, but has a {}", kind_of(mapping));
    return mapping.attr("items")();
  };
  Groups groups;
  if (given.is_none()) return groups;
  for (const nb::handle group : items(given)) {
    auto& [pattern, changes] = groups.emplace_back();
    pattern = nb::str(group[0]).c_str();
    for (const nb::handle entry : items(group[1])) {
      const std::string name = nb::str(entry[0]).c_str();
      const auto option = std::ranges::find(kind.options, name, &Option::name);
      const std::vector<std::string> parts = option != kind.options.end() && !option->parts.empty()
                                                 ? option->parts
                                                 : std::vector{name};
      std::vector<double> values(1);
      if (!(parts.size() == 1 ? nb::try_cast(entry[1], values[0])
                              : nb::try_cast(entry[1], values)) ||
          values.size() != parts.size())
        fail("the group \"{}\": {} cannot be {}", pattern, name, nb::repr(entry[1]).c_str());
      for (size_t i = 0; i < parts.size(); ++i) changes[parts[i]] = values[i];
    }
  }
  return groups;
}

/// Makes the dataclass. `check` refuses an instance whose options do not go together.
void define_class(nb::module_& module, const Kind& kind, const char* base,
                  void (*check)(nb::handle) = nullptr) {
  const nb::module_ dataclasses = nb::module_::import_("dataclasses");
  const bool is_optimizer = base == std::string_view("Optimizer");
  Parameters parameters;
  std::map<std::string, nb::object> defaults{{"groups", nb::none()}};
  for (const Option& option : kind.options) {
    parameters.push_back(parameter_of(option));
    defaults[option.name] =
        option.rules.is_required ? dataclasses.attr("MISSING") : to_object(option, option.initial);
    if (is_optimizer && option.name == "lr") parameters.back().type += " | Schedule";
  }
  if (is_optimizer) {
    parameters.push_back({"groups", "Mapping[str, Mapping[str, float | Sequence[float]]] | None",
                          "Other options for the weights that a glob pattern matches. A later "
                          "pattern overrides an earlier.",
                          "None"});
  }
  std::ranges::stable_sort(parameters, std::greater<>(), &Parameter::is_positional);
  nb::list fields;
  for (const Parameter& each : parameters) {
    fields.append(nb::make_tuple(each.name, each.type,
                                 dataclasses.attr("field")("default"_a = defaults.at(each.name),
                                                           "kw_only"_a = !each.is_positional)));
  }
  nb::dict members;
  members["__doc__"] = docstring_of(kind.summary, parameters);
  members[kKindAttribute] = kind.name;
  // Each value becomes a checked copy, so that a later change to the caller's list changes nothing.
  members["__post_init__"] = nb::cpp_function(
      [options = kind.options, check, is_optimizer](nb::handle self) {
        const nb::object set = nb::module_::import_("builtins").attr("object").attr("__setattr__");
        for (const Option& option : options) {
          const nb::object given = self.attr(option.name.c_str());
          if (option.name == "lr" && to_schedule(given).index() != 0) continue;
          if (double rate = 0; option.name == "lr" && !nb::try_cast(given, rate))
            fail("lr must be a number or a schedule, but is of type {}", kind_of(given));
          set(self, option.name, to_object(option, to_value(option, given)));
        }
        if (check != nullptr) check(self);
        if (is_optimizer && !self.attr("groups").is_none()) {
          nb::dict copy;
          for (const nb::handle group : self.attr("groups").attr("items")())
            copy[group[0]] = nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(group[1]);
          set(self, "groups", copy);
        }
      },
      nb::is_method());
  const nb::object type = dataclasses.attr("make_dataclass")(
      kind.class_name, fields,
      "bases"_a = *base != '\0' ? nb::make_tuple(module.attr(base)) : nb::make_tuple(),
      "namespace"_a = members, "frozen"_a = true);
  type.attr("__module__") = "onnxgrad";
  module.attr(kind.class_name.c_str()) = type;
}

template <class Options>
Kind kind_of_struct(const char* name, const char* summary) {
  Options defaults{};
  const std::vector<Field> fields = fields_of(defaults);
  return {name, name, summary, {fields.begin(), fields.end()}};
}

void define_base(nb::module_& module, const char* name, const char* summary) {
  nb::dict members;
  members["__doc__"] = summary;
  members["__module__"] = "onnxgrad";
  module.attr(name) = nb::module_::import_("builtins").attr("type")(name, nb::tuple(), members);
}

/// A loss that holds a model, and so is no dataclass.
void define_graph_loss(nb::module_& module) {
  nb::class_<LossGraph> type(
      module, "Graph", "A loss that another ONNX model computes: the mean of its first output.");
  define(
      type, "__init__",
      [](LossGraph* self, nb::handle model) { new (self) LossGraph{load_any(model, {})}; },
      "Loads the model.",
      {{"model", kModelType,
        "Its inputs are the trained model's tensors of the same names, and else the batch's "
        "arrays."}},
      "None", "model"_a.none());
  type.def("__getstate__", [](const LossGraph& self) { return to_state(self.model); })
      .def("__setstate__", [](LossGraph& self, const nb::tuple& state) {
        new (&self) LossGraph{from_state(state)};
      });
  type.def("__repr__",
           [](const LossGraph& self) { return nb::str("Graph({!r})").format(self.model); });
}

/// What scripts/generate.py writes the C++ structs and the reference page from.
nb::dict schema() {
  const auto listed = [](const std::vector<const Kind*>& kinds) {
    nb::list all;
    for (const Kind* kind : kinds) {
      nb::list options;
      for (const Option& option : kind->options) {
        options.append(nb::make_tuple(option.name, static_cast<int>(option.type), option.initial,
                                      option.help, option.parts.size()));
      }
      all.append(nb::make_tuple(kind->name, kind->class_name, kind->summary, options));
    }
    return all;
  };
  settings::Settings unused;
  nb::list keys;
  for (const settings::Key& key : settings::keys_of(unused))
    keys.append(nb::make_tuple(std::string(settings::heading_of(key.topic)), key.name,
                               key.placeholder, key.help, key.takes > settings::Key::Takes::One));
  nb::dict found;
  found["optimizers"] = listed(optimizer_kinds());
  found["losses"] = listed(loss_kinds());
  found["keys"] = keys;
  return found;
}

}  // namespace

Optimizer to_optimizer(nb::handle object) {
  if (nb::isinstance<nb::str>(object)) return optimizer_named(nb::cast<std::string>(object));
  const Kind* kind = kind_among(optimizer_kinds(), object);
  if (kind == nullptr) fail("{} is not one of onnxgrad's optimizers", nb::repr(object).c_str());
  Optimizer optimizer{
      kind->name, {}, to_schedule(object.attr("lr")), to_groups(object.attr("groups"), *kind)};
  for (const Option& option : kind->options) {
    if (option.name != "lr" || optimizer.schedule.index() == 0)
      optimizer.options[option.name] = to_value(option, object.attr(option.name.c_str()));
  }
  return optimizer;
}

Loss to_loss(nb::handle object) {
  if (object.is_none()) return NoLoss();
  if (nb::isinstance<nb::str>(object)) return loss_named(nb::cast<std::string>(object));
  if (nb::isinstance<LossGraph>(object)) return nb::cast<LossGraph>(object);
  if (const Kind* kind = kind_among(loss_kinds(), object)) {
    Loss loss(kind->name, {});
    for (const Option& option : kind->options)
      loss.options[option.name] = to_value(option, object.attr(option.name.c_str()));
    return loss;
  }
  const auto is_list = [](nb::handle each) {
    return nb::isinstance<nb::list>(each) || nb::isinstance<nb::tuple>(each);
  };
  if (!is_list(object)) fail("{} is not one of onnxgrad's losses", nb::repr(object).c_str());
  LossSum sum;
  for (const nb::handle entry : object) {
    double weight = 0;
    if (!is_list(entry) || nb::len(entry) != 2 || !nb::try_cast(entry[0], weight))
      fail("each entry in a list of losses must be (weight, loss), but one is {}",
           nb::repr(entry).c_str());
    sum.push_back({weight, to_loss(entry[1])});
  }
  return sum;
}

LossScale to_loss_scale(nb::handle object) {
  if (object.is_none()) return {};
  if (kind_name_of(object) == "AutoLossScale") return members_of<AutoLossScale>(object);
  if (nb::isinstance<nb::str>(object) && nb::cast<std::string>(object) == "auto")
    return AutoLossScale();
  if (double fixed = 0; !nb::isinstance<nb::bool_>(object) && nb::try_cast(object, fixed))
    return fixed;
  fail("loss_scale must be a number or an AutoLossScale, but is {}", nb::repr(object).c_str());
}

LoRA to_lora(nb::handle object) {
  if (kind_name_of(object) != "LoRA")
    fail("lora must be a LoRA, but is of type {}", kind_of(object));
  return members_of<LoRA>(object);
}

bool is_dataset(nb::handle object) { return kind_name_of(object) == "Dataset"; }

Dataset to_dataset(nb::handle object) {
  return is_dataset(object) ? members_of<Dataset>(object) : Dataset{to_path(object)};
}

void bind_options(nb::module_& module) {
  define_base(module, "Optimizer", "The base of all optimizers, such as AdamW.");
  define_base(module, "Schedule",
              "The base of Cosine, Linear and Step, which an optimizer takes as its lr.");
  define_base(module, "Loss",
              "The base of the losses that have plain options, such as CrossEntropy.");
  for (const Kind* kind : optimizer_kinds())
    define_class(module, *kind, "Optimizer", [](nb::handle self) { validate(to_optimizer(self)); });
  for (const Kind& kind :
       {kind_of_struct<Cosine>("Cosine", "A warm-up, and then half a cosine from peak to final."),
        kind_of_struct<Linear>("Linear", "A warm-up, and then a line from peak to final."),
        kind_of_struct<StepDecay>(
            "Step", "A warm-up, and then a fall by factor after every so many updates.")})
    define_class(module, kind, "Schedule", [](nb::handle self) { validate(to_schedule(self)); });
  for (const Kind* kind : loss_kinds()) define_class(module, *kind, "Loss");
  define_graph_loss(module);
  for (const Kind& kind :
       {kind_of_struct<Dataset>("Dataset", "A file or a folder of images, and how to read it."),
        kind_of_struct<LoRA>(
            "LoRA", "Trains two thin matrices beside each chosen weight, in place of the weight."),
        kind_of_struct<AutoLossScale>(
            "AutoLossScale", "A loss scale that turns round before float16 gradients overflow.")})
    define_class(module, kind, "");
  module.def("_schema", schema);
}

}  // namespace onnxgrad::python
