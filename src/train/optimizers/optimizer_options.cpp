// Looks up optimizers by name, and sets and validates their options.
#include "core/fail.hpp"
#include "core/text.hpp"
#include "train/optimizers/update.hpp"

namespace onnxgrad {

std::vector<const Kind*> optimizer_kinds() {
  std::vector<const Kind*> kinds;
  for (const OptimizerKind& kind : all_optimizers()) kinds.push_back(&kind);
  return kinds;
}

const OptimizerKind& optimizer_kind(std::string_view name) {
  std::vector<std::string> names;
  for (const OptimizerKind& kind : all_optimizers()) {
    if (names.emplace_back(kind.name) == lowercase(name)) return kind;
  }
  fail("there is no optimizer \"{}\": the choices are {}", name, choices_for(name, names));
}

Optimizer optimizer_named(std::string_view name) { return completed({std::string(name)}); }

void set_option(Optimizer& optimizer, std::string_view name, double value) {
  const OptimizerKind& kind = optimizer_kind(optimizer.name);
  OptionValues options = kind.completed(optimizer.options);
  std::vector<std::string> names;
  for (const Option& option : kind.options) {
    OptionValue& own = options[option.name];
    if (option.parts.empty() && names.emplace_back(option.name) == name) own = value;
    for (size_t i = 0; i < option.parts.size(); ++i) {
      if (names.emplace_back(option.parts[i]) == name)
        std::get<std::vector<double>>(own)[i] = value;
    }
  }
  if (!contains(names, name))
    fail("\"{}\" is not an option of {}, which has {}", name, kind.name, choices_for(name, names));
  optimizer.options = kind.completed(options);
}

Optimizer completed(Optimizer optimizer) {
  const OptimizerKind& kind = optimizer_kind(optimizer.name);
  optimizer.name = kind.name;
  optimizer.options = kind.completed(optimizer.options);
  if (kind.check != nullptr) kind.check(optimizer.options);
  validate(optimizer.schedule);
  for (const auto& group : optimizer.groups) {
    within(fmt::format("the group \"{}\"", group.first), [&] {
      Optimizer changed{optimizer.name, optimizer.options};
      for (const auto& [name, value] : group.second) set_option(changed, name, value);
      validate(changed);
    });
  }
  return optimizer;
}

void validate(const Optimizer& optimizer) { completed(optimizer); }

}  // namespace onnxgrad
