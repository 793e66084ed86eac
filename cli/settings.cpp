// From flags to a trainer's options.
#include <algorithm>
#include <cmath>

#include "commands.hpp"
#include "core/fail.hpp"
#include "core/shape.hpp"

namespace onnxgrad::cli {
namespace {

/// Takes what comes before `separator` off the front of `text`, or all of it.
std::string take_until(std::string& text, char separator) {
  const size_t end = text.find(separator);
  std::string front = text.substr(0, end);
  text.erase(0, end == std::string::npos ? end : end + 1);
  return front;
}

double number_in(const std::string& text, std::string_view what) {
  if (text == "true" || text == "false") return text == "true" ? 1 : 0;
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  if (text.empty() || *end != '\0') fail("{} must be a number, but is \"{}\"", what, text);
  return number;
}

bool has_cross_entropy_options(const CrossEntropy& given) {
  return given.ignore_index != CrossEntropy().ignore_index || given.label_smoothing != 0 ||
         !given.weight.empty() || given.axis || given.shift != 0;
}

/// From NAME[,output=TENSOR][,labels=KEY].
Loss one_loss(std::string text, const Arguments& arguments) {
  if (text.starts_with("output:") || text.starts_with("graph:"))
    return take_until(text, ':') == "output" ? Loss(Output{text}) : Loss(LossGraph{load(text)});
  const std::string name = take_until(text, ',');
  Loss loss = loss_named(name);
  if (name == "cross_entropy" ||
      (name == "auto" && has_cross_entropy_options(arguments.cross_entropy)))
    loss = arguments.cross_entropy;
  if (name == "huber") loss = Huber{.delta = arguments.delta.value_or(Huber().delta)};
  if (name == "contrastive")
    loss = Contrastive{.temperature = arguments.temperature.value_or(Contrastive().temperature),
                       .pooling = arguments.pooling.value_or(Contrastive().pooling)};
  std::map<std::string, std::string> names{{"output", arguments.loss_output},
                                           {"labels", arguments.labels}};
  while (!text.empty()) {
    const std::string key = take_until(text, '=');
    if (!names.contains(key))
      fail("after a loss's name come only output=TENSOR and labels=KEY, and not \"{}\"", key);
    names[key] = take_until(text, ',');
  }
  std::visit(
      [&](auto& options) {
        if constexpr (requires { options.labels; }) {
          options.output = names["output"];
          options.labels = names["labels"];
        }
      },
      loss);
  return loss;
}

Loss chosen_loss(const Arguments& arguments) {
  LossSum sum;
  std::vector<std::string_view> names;
  for (std::string text :
       arguments.losses.empty() ? std::vector<std::string>{"auto"} : arguments.losses) {
    const bool is_weighted = text.find('*') < text.find_first_of(":,");
    const double weight =
        is_weighted ? number_in(take_until(text, '*'), "the weight of a loss") : 1;
    sum.push_back({weight, one_loss(text, arguments)});
    names.push_back(name_of(sum.back().loss));
  }
  for (const auto& [name, is_given] :
       {std::pair("cross_entropy", has_cross_entropy_options(arguments.cross_entropy)),
        {"huber", arguments.delta.has_value()},
        {"contrastive", arguments.temperature || arguments.pooling}}) {
    if (is_given && std::ranges::count(names, name) == 0)
      fail("an option of {} is given, but the loss is {}", name,
           fmt::format("{}", fmt::join(names, " and ")));
  }
  return sum.size() == 1 && sum[0].weight == 1 ? sum[0].loss : sum;
}

LrSchedule chosen_schedule(const Arguments& arguments, double peak) {
  const std::string& name = arguments.schedule;
  const int64_t warmup = arguments.warmup.value_or(0);
  if (name != "step" && (arguments.step_every || arguments.step_factor))
    fail("--step-every and --step-factor need --schedule step");
  if (name == "cosine")
    return Cosine{peak, arguments.schedule_steps, warmup, arguments.final_lr.value_or(0)};
  if (name == "linear")
    return Linear{peak, arguments.schedule_steps, warmup, arguments.final_lr.value_or(0)};
  if (arguments.schedule_steps || arguments.final_lr)
    fail("--schedule-steps and --final-lr need --schedule cosine or linear");
  if (name != "step") return arguments.warmup ? StepDecay{peak, 1, 1, warmup} : LrSchedule();
  if (!arguments.step_every) fail("--schedule step needs --step-every");
  return StepDecay{peak, *arguments.step_every, arguments.step_factor.value_or(0.1), warmup};
}

/// From KEY=VALUE,KEY=VALUE. A truth needs no value.
std::map<std::string, std::string> settings_in(std::string text) {
  std::map<std::string, std::string> settings;
  while (!text.empty()) {
    std::string value = take_until(text, ',');
    const bool is_flag = value.find('=') == std::string::npos;
    const std::string key = take_until(value, '=');
    if (is_flag && !contains(std::array{"nesterov", "amsgrad", "centered", "maximize"}, key))
      fail("an optimizer's options are KEY=VALUE, as in beta1=0.9,beta2=0.99, but one is \"{}\"",
           key);
    settings[key] = is_flag ? "true" : value;
  }
  return settings;
}

Optimizer chosen_optimizer(const Arguments& arguments) {
  Optimizer optimizer = optimizer_named(arguments.optimizer);
  if (arguments.lr) set_option(optimizer, "lr", *arguments.lr);
  if (arguments.weight_decay) set_option(optimizer, "weight_decay", *arguments.weight_decay);
  if (arguments.momentum)
    within("--momentum", [&] { set_option(optimizer, "momentum", *arguments.momentum); });
  for (const std::string& text : arguments.optimizer_options) {
    for (const auto& [key, value] : settings_in(text)) {
      auto* const muon = std::get_if<Muon>(&optimizer);
      muon != nullptr&& key == "adjust_lr_fn" ? void(muon->adjust_lr_fn = value)
                                              : set_option(optimizer, key, number_in(value, key));
    }
  }
  Groups groups;
  for (const auto& [pattern, text] : arguments.groups) {
    groups.emplace_back().first = pattern;
    for (const auto& [key, value] : settings_in(text))
      groups.back().second[key] = number_in(value, key);
  }
  std::visit(
      [&](auto& options) {
        options.schedule = chosen_schedule(arguments, options.lr);
        options.groups = groups;
      },
      optimizer);
  validate(optimizer);
  return optimizer;
}

size_t bytes_in(const std::string& text) {
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  std::string unit;
  for (const char letter : std::string_view(end))
    unit.append(letter == ' ' ? 0 : 1,
                static_cast<char>(std::tolower(static_cast<unsigned char>(letter))));
  const size_t prefix = unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit[0]);
  if (prefix != std::string::npos) unit.erase(0, 1);
  if (end == text.c_str() || !(number >= 0) || (!unit.empty() && unit != "b" && unit != "ib"))
    fail("--memory-limit must be a size, such as 500MB or 1.5GiB, but is \"{}\"", text);
  const double factor =
      prefix == std::string::npos ? 1 : std::pow(unit == "b" ? 1000 : 1024, prefix + 1);
  return static_cast<size_t>(std::min(number * factor, 0x1p62));
}

LossScale chosen_scale(const Arguments& arguments) {
  const std::string& text = arguments.loss_scale;
  const std::vector<std::string>& track = arguments.scale_track;
  const bool has_options = arguments.scale_initial || arguments.scale_edge ||
                           arguments.scale_threshold || arguments.scale_period || !track.empty();
  if (text.empty() && !has_options) return {};
  if (!text.empty() && text != "auto") {
    if (has_options)
      fail("an option of the automatic scale is given, but --loss-scale is {}", text);
    char* end = nullptr;
    const double fixed = std::strtod(text.c_str(), &end);
    if (*end != '\0') fail("--loss-scale must be a number or auto, but is {}", text);
    return fixed;
  }
  AutoLossScale options;
  options.initial = arguments.scale_initial.value_or(options.initial);
  options.edge = arguments.scale_edge.value_or(options.edge);
  options.threshold = arguments.scale_threshold.value_or(options.threshold);
  options.period = arguments.scale_period.value_or(options.period);
  if (track.size() == 1 && (track[0] == "all" || track[0] == "conv_matmul")) {
    options.track = track[0];
  } else if (!track.empty()) {
    options.track = track;
  }
  return options;
}

}  // namespace

Model load_for_training(const Arguments& arguments) {
  Model model = load(arguments.model, arguments.load);
  for (const auto& [kept, copy] : arguments.ties) model.tie(kept, copy);
  if (arguments.classes) model.replace_head(*arguments.classes, arguments.trainer.seed);
  return model;
}

TrainerOptions trainer_options(const Arguments& arguments) try {
  TrainerOptions options = arguments.trainer;
  options.loss = chosen_loss(arguments);
  options.optimizer = chosen_optimizer(arguments);
  options.precision = precision_named(arguments.precision);
  options.loss_scale = chosen_scale(arguments);
  validate(options.loss_scale);
  if (arguments.memory_limit) options.memory_limit = bytes_in(*arguments.memory_limit);
  if (arguments.lora || arguments.lora_rank || arguments.lora_alpha ||
      !arguments.lora_targets.empty())
    options.lora = LoRA{arguments.lora_rank.value_or(LoRA().rank),
                        arguments.lora_alpha.value_or(LoRA().alpha), arguments.lora_targets};
  return options;
} catch (const Error& error) {
  throw UsageError(error.what());
}

}  // namespace onnxgrad::cli
