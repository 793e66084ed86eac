// Turns Settings, the flags or C keys as they were given, into TrainerOptions and FitOptions. It
// parses the small syntaxes of losses, optimizer options and groups, and refuses keys that do not
// go together.
#include "core/fail.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "options/settings.hpp"

namespace onnxgrad::settings {
namespace {

const Kind& kind_named(const std::vector<const Kind*>& kinds, const std::string& name) {
  return **std::ranges::find(kinds, name, &Kind::name);
}

const Option* find_option(const Kind& kind, const std::string& name) {
  const auto found = std::ranges::find(kind.options, name, &Option::name);
  return found != kind.options.end() ? &*found : nullptr;
}

/// Sets each member of `options` that `noted` has a value for, and removes that value from `noted`.
template <class Options>
Options with_noted(Options options, OptionValues& noted) {
  for (const Field& field : fields_of(options)) {
    if (const auto taken = noted.extract(field.name)) field.set(taken.mapped());
  }
  return options;
}

double number_in(const std::string& text, std::string_view what) {
  if (text == "true" || text == "false") return text == "true" ? 1 : 0;
  const std::optional<double> number = as_number(text);
  if (!number) fail("{} must be a number, but is \"{}\"", what, text);
  return *number;
}

/// Whether a key has given another value than its default to an option of `kind` that `other`
/// lacks.
bool has_options_beyond(const Kind& kind, const Kind& other, const OptionValues& noted) {
  return std::ranges::any_of(kind.options, [&](const Option& option) {
    return noted.has(option.name) && noted.at(option.name) != option.initial &&
           find_option(other, option.name) == nullptr;
  });
}

/// Parses NAME[,output=TENSOR][,labels=KEY], output:TENSOR or graph:FILE.
Loss one_loss(std::string text, const OptionValues& noted) {
  if (text.starts_with("output:") || text.starts_with("graph:"))
    return take_until(text, ':') == "output" ? Loss("output", {{"name", text}})
                                             : Loss(LossGraph{load(text)});
  if (text == "none") return NoLoss();
  Loss loss = loss_named(take_until(text, ','));
  // Giving an option of cross-entropy turns the automatic loss into cross-entropy. It must still
  // detect a language model and shift its labels, as the automatic loss would.
  if (loss.name == "auto" && has_options_beyond(kind_named(loss_kinds(), "cross_entropy"),
                                                kind_named(loss_kinds(), "auto"), noted))
    (loss = loss_named("cross_entropy")).options["finds_shift"] = true;
  for (const Option& option : kind_named(loss_kinds(), loss.name).options) {
    if (noted.has(option.name)) loss.options[option.name] = noted.at(option.name);
  }
  while (!text.empty()) {
    const std::string key = take_until(text, '=');
    if (key != "output" && key != "labels")
      fail("after a loss's name come only output=TENSOR and labels=KEY, and not \"{}\"", key);
    loss.options[key] = take_until(text, ',');
  }
  return loss;
}

Loss chosen_loss(const Settings& given) {
  LossSum sum;
  std::vector<std::string> names;
  OptionValues unused = given.loss_options;
  for (std::string text : given.losses.empty() ? std::vector<std::string>{"auto"} : given.losses) {
    const bool is_weighted = text.find('*') < text.find_first_of(":,");
    const double weight =
        is_weighted ? number_in(take_until(text, '*'), "the weight of a loss") : 1;
    sum.push_back({weight, one_loss(text, given.loss_options)});
    names.push_back(sum.back().loss.name);
    for (const auto& entry : sum.back().loss.options) unused.erase(entry.first);
  }
  for (const Kind* kind : loss_kinds()) {
    if (has_options_beyond(*kind, kind_named(loss_kinds(), "auto"), unused))
      fail("an option of {} is given, but the loss is {}", kind->name,
           fmt::format("{}", fmt::join(names, " and ")));
  }
  return sum.size() == 1 && sum[0].weight == 1 ? sum[0].loss : Loss(sum);
}

LrSchedule chosen_schedule(const Settings& given, double peak) {
  const std::string& name = given.schedule;
  OptionValues noted = given.schedule_options;
  if (name != "step" && (noted.has("every") || noted.has("factor")))
    fail("--step-every and --step-factor need --schedule step");
  if (name == "cosine") return with_noted(Cosine{peak}, noted);
  if (name == "linear") return with_noted(Linear{peak}, noted);
  if (noted.has("steps") || noted.has("final"))
    fail("--schedule-steps and --final-lr need --schedule cosine or linear");
  if (name == "step" && !noted.has("every")) fail("--schedule step needs --step-every");
  if (name.empty() && noted.empty()) return {};
  return with_noted(StepDecay{peak, 1, name == "step" ? 0.1 : 1}, noted);
}

/// Parses KEY=VALUE,KEY=VALUE. A boolean option without a value is true.
std::map<std::string, std::string> pairs_in(std::string text, const Kind& kind) {
  std::map<std::string, std::string> pairs;
  while (!text.empty()) {
    std::string value = take_until(text, ',');
    const bool is_bare = value.find('=') == std::string::npos;
    const std::string key = take_until(value, '=');
    const Option* option = find_option(kind, key);
    if (is_bare && (option == nullptr || option->type != Option::Flag))
      fail("the options of {} are KEY=VALUE, as in lr=0.1,weight_decay=0, but one is \"{}\"",
           kind.name, key);
    pairs[key] = is_bare ? "true" : value;
  }
  return pairs;
}

Optimizer chosen_optimizer(const Settings& given, bool& has_lr) {
  Optimizer optimizer = optimizer_named(given.optimizer.empty() ? "adamw" : given.optimizer);
  const Kind& kind = kind_named(optimizer_kinds(), optimizer.name);
  has_lr = given.optimizer_options.has("lr");
  optimizer.options = kind.completed(given.optimizer_options);
  for (const std::string& text : given.optimizer_pairs) {
    for (const auto& [key, value] : pairs_in(text, kind)) {
      has_lr = has_lr || key == "lr";
      const Option* option = find_option(kind, key);
      option != nullptr && option->type == Option::Text
          ? void(optimizer.options[key] = value)
          : set_option(optimizer, key, number_in(value, key));
    }
  }
  for (const std::string& text : given.groups) {
    const size_t space = text.rfind(' ');
    if (space == std::string::npos)
      fail("a group is a pattern and its options, as in \"*.bias lr=0\", but one is \"{}\"", text);
    optimizer.groups.emplace_back().first = text.substr(0, space);
    for (const auto& [key, value] : pairs_in(text.substr(space + 1), kind))
      optimizer.groups.back().second[key] = number_in(value, key);
  }
  optimizer.schedule = chosen_schedule(given, optimizer.options.number("lr"));
  validate(optimizer);
  return optimizer;
}

LossScale chosen_scale(const Settings& given) {
  const std::string& text = given.loss_scale;
  OptionValues noted = given.scale_options;
  if (text.empty() && noted.empty()) return {};
  if (text.empty() || text == "auto") return with_noted(AutoLossScale(), noted);
  if (!noted.empty())
    fail("an option of the automatic scale is given, but --loss-scale is {}", text);
  if (!as_number(text)) fail("--loss-scale must be a number or auto, but is {}", text);
  return *as_number(text);
}

}  // namespace

TrainerOptions trainer_options(const Settings& given) {
  TrainerOptions options = given.trainer;
  options.loss = chosen_loss(given);
  bool has_lr = false;
  options.optimizer = chosen_optimizer(given, has_lr);
  options.choose_lr = given.optimizer.empty() && !has_lr;
  const auto names_decay = [](const std::string& text) {
    return text.find("weight_decay") != std::string::npos;
  };
  options.choose_weight_decay = !given.optimizer_options.has("weight_decay") &&
                                std::ranges::none_of(given.optimizer_pairs, names_decay) &&
                                std::ranges::none_of(given.groups, names_decay);
  options.loss_scale = chosen_scale(given);
  validate(options.loss_scale);
  if (OptionValues noted = given.lora_options; given.lora || !noted.empty())
    options.lora = with_noted(LoRA(), noted);
  return options;
}

FitOptions fit_options(const Settings& given) {
  FitOptions options = given.fit;
  options.progress = !given.quiet;
  if (options.checkpoint.empty() &&
      (options.checkpoint_every || (options.resume && options.rescue.empty())))
    fail("{} needs --checkpoint", options.checkpoint_every ? "--checkpoint-every" : "--resume");
  if (!given.validation.empty()) set_validation(options, given.validation);
  return options;
}

void set_validation(FitOptions& options, const std::string& text) {
  std::error_code ignored;
  if (!std::filesystem::exists(text, ignored)) {
    options.validates_on_end = text.starts_with("last:");
    const std::string share = text.substr(options.validates_on_end ? 5 : 0);
    options.validation_share = as_number(share);
    if (!options.validation_share &&
        (options.validates_on_end || share.find_first_not_of("0123456789.,%") == std::string::npos))
      options.validation_share = NAN;
  }
  if (!options.validation_share) options.validation = std::filesystem::path(text);
  if (const double share = options.validation_share.value_or(0.5); !(share > 0 && share < 1))
    fail("--validation must be data, or a share between 0 and 1 such as 0.1 or last:0.1, but is {}",
         text);
}

}  // namespace onnxgrad::settings
