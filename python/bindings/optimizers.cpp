// Optimizers and schedules.
#include <nanobind/stl/array.h>

#include "bindings.hpp"
#include "core/fail.hpp"

namespace onnxgrad::python {
namespace {

template <class Options, class... Fields>
void construct(Options* self, Fields... fields) {
  validate(LrSchedule(*new (self) Options{fields...}));
}

template <class Options>
void bind_decline(nb::module_& module, const char* name, const char* summary) {
  nb::class_<Options>(module, name, summary)
      .def("__init__", construct<Options, double, std::optional<int64_t>, int64_t, double>,
           "peak"_a, "steps"_a = nb::none(), "warmup"_a = 0, "final"_a = 0.0);
}

void set_rate(nb::handle given, double& lr, LrSchedule& schedule) {
  if (nb::try_cast(given, lr)) return;
  if (given.is_none() || !nb::try_cast(given, schedule))
    fail("lr must be a number or a schedule, but is of type {}", kind_of(given));
}

Groups to_groups(nb::handle given) {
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
    for (const nb::handle option : items(group[1])) {
      const std::string name = nb::str(option[0]).c_str();
      const std::vector<std::string> parts =
          name == "betas"             ? std::vector<std::string>{"beta1", "beta2"}
          : name == "ns_coefficients" ? std::vector<std::string>{"ns_a", "ns_b", "ns_c"}
                                      : std::vector{name};
      std::vector<double> values(1);
      if (!(parts.size() == 1 ? nb::try_cast(option[1], values[0])
                              : nb::try_cast(option[1], values)) ||
          values.size() != parts.size())
        fail("the group \"{}\": {} cannot be {}", pattern, name, nb::repr(option[1]).c_str());
      for (size_t i = 0; i < parts.size(); ++i) changes[parts[i]] = values[i];
    }
  }
  return groups;
}

template <class Options, class T>
struct Field {
  const char* name;
  T Options::*member;
};
template <class Options, class T>
Field<Options, T> field(const char* name, T Options::*member) {
  return {name, member};
}

/// `fields` are those between `lr` and `schedule`, in order.
template <class Options, class... Types>
void bind_optimizer(nb::module_& module, const char* name, const char* summary,
                    Field<Options, Types>... fields) {
  const Options defaults;
  nb::class_<Options>(module, name, summary)
      .def(
          "__init__",
          [](Options* self, nb::handle lr, Types... values, nb::handle groups) {
            Options options{Options().lr, values..., {}, to_groups(groups)};
            set_rate(lr, options.lr, options.schedule);
            validate(options);
            new (self) Options(std::move(options));
          },
          "lr"_a = defaults.lr, nb::kw_only(), (nb::arg(fields.name) = defaults.*fields.member)...,
          "groups"_a = nb::none())
      .def_prop_ro("lr", [](const Options& self) {
        return self.schedule.index() == 0 ? nb::cast(self.lr)
                                          : nb::cast(self.schedule, nb::rv_policy::copy);
      });
}

template <class Options>
void bind_adam(nb::module_& module, const char* name, const char* summary) {
  bind_optimizer(module, name, summary, field("betas", &Options::betas),
                 field("eps", &Options::eps), field("weight_decay", &Options::weight_decay),
                 field("amsgrad", &Options::amsgrad), field("maximize", &Options::maximize));
}

}  // namespace

void bind_optimizers(nb::module_& module) {
  bind_decline<Cosine>(module, "Cosine",
                       "A warm-up, and then half a cosine from `peak` to `final`.");
  bind_decline<Linear>(module, "Linear", "A warm-up, and then a line from `peak` to `final`.");
  nb::class_<StepDecay>(module, "Step", "A warm-up, and then `factor` after `every` updates.")
      .def("__init__", construct<StepDecay, double, int64_t, double, int64_t>, "peak"_a, "every"_a,
           "factor"_a, "warmup"_a = 0);

  bind_adam<Adam>(module, "Adam", "Adam, as in PyTorch.");
  bind_adam<AdamW>(module, "AdamW", "Adam with decoupled weight decay, as in PyTorch.");
  bind_optimizer(module, "SGD", "Stochastic gradient descent, as in PyTorch.",
                 field("momentum", &SGD::momentum), field("dampening", &SGD::dampening),
                 field("weight_decay", &SGD::weight_decay), field("nesterov", &SGD::nesterov),
                 field("maximize", &SGD::maximize));
  bind_optimizer(module, "RMSprop", "RMSprop, as in PyTorch.", field("alpha", &RMSprop::alpha),
                 field("eps", &RMSprop::eps), field("weight_decay", &RMSprop::weight_decay),
                 field("momentum", &RMSprop::momentum), field("centered", &RMSprop::centered),
                 field("maximize", &RMSprop::maximize));
  bind_optimizer(module, "Adagrad", "Adagrad, as in PyTorch.",
                 field("lr_decay", &Adagrad::lr_decay),
                 field("weight_decay", &Adagrad::weight_decay),
                 field("initial_accumulator_value", &Adagrad::initial_accumulator_value),
                 field("eps", &Adagrad::eps), field("maximize", &Adagrad::maximize));
  bind_optimizer(module, "Adadelta", "Adadelta, as in PyTorch.", field("rho", &Adadelta::rho),
                 field("eps", &Adadelta::eps), field("weight_decay", &Adadelta::weight_decay),
                 field("maximize", &Adadelta::maximize));
  bind_optimizer(module, "LAMB", "LAMB, as in its paper.", field("betas", &LAMB::betas),
                 field("eps", &LAMB::eps), field("weight_decay", &LAMB::weight_decay));
  bind_optimizer(module, "Muon", "Muon, as in PyTorch. Vectors get AdamW.",
                 field("weight_decay", &Muon::weight_decay), field("momentum", &Muon::momentum),
                 field("nesterov", &Muon::nesterov),
                 field("ns_coefficients", &Muon::ns_coefficients), field("eps", &Muon::eps),
                 field("ns_steps", &Muon::ns_steps), field("adjust_lr_fn", &Muon::adjust_lr_fn));
}

}  // namespace onnxgrad::python
