// From what was given to the options of a trainer and of its run.
#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "options/settings.hpp"

namespace onnxgrad::settings {
namespace {

double number_in(const std::string& text, std::string_view what) {
  if (text == "true" || text == "false") return text == "true" ? 1 : 0;
  const std::optional<double> number = as_number(text);
  if (!number) fail("{} must be a number, but is \"{}\"", what, text);
  return *number;
}

bool has_cross_entropy_options(const CrossEntropy& options) {
  return options.ignore_index != CrossEntropy().ignore_index || options.label_smoothing != 0 ||
         !options.weight.empty() || options.axis || options.shift != 0;
}

/// From NAME[,output=TENSOR][,labels=KEY].
Loss one_loss(std::string text, const Settings& given) {
  if (text.starts_with("output:") || text.starts_with("graph:"))
    return take_until(text, ':') == "output" ? Loss(Output{text}) : Loss(LossGraph{load(text)});
  if (text == "none") return NoLoss();
  const std::string name = take_until(text, ',');
  Loss loss = loss_named(name);
  if (name == "cross_entropy" || (name == "auto" && has_cross_entropy_options(given.cross_entropy)))
    loss = given.cross_entropy;
  if (auto* entropy = std::get_if<CrossEntropy>(&loss)) entropy->finds_shift = name == "auto";
  if (name == "huber") loss = Huber{.delta = given.delta.value_or(Huber().delta)};
  if (name == "contrastive")
    loss = Contrastive{.temperature = given.temperature.value_or(Contrastive().temperature),
                       .pooling = given.pooling.value_or(Contrastive().pooling)};
  std::map<std::string, std::string> names{{"output", given.loss_output}, {"labels", given.labels}};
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

Loss chosen_loss(const Settings& given) {
  LossSum sum;
  std::vector<std::string_view> names;
  for (std::string text : given.losses.empty() ? std::vector<std::string>{"auto"} : given.losses) {
    const bool is_weighted = text.find('*') < text.find_first_of(":,");
    const double weight =
        is_weighted ? number_in(take_until(text, '*'), "the weight of a loss") : 1;
    sum.push_back({weight, one_loss(text, given)});
    names.push_back(name_of(sum.back().loss));
  }
  for (const auto& [name, is_given] :
       {std::pair("cross_entropy", has_cross_entropy_options(given.cross_entropy)),
        {"huber", given.delta.has_value()},
        {"contrastive", given.temperature || given.pooling}}) {
    if (is_given && std::ranges::count(names, name) == 0)
      fail("an option of {} is given, but the loss is {}", name,
           fmt::format("{}", fmt::join(names, " and ")));
  }
  return sum.size() == 1 && sum[0].weight == 1 ? sum[0].loss : sum;
}

LrSchedule chosen_schedule(const Settings& given, double peak) {
  const std::string& name = given.schedule;
  const int64_t warmup = given.warmup.value_or(0);
  if (name != "step" && (given.step_every || given.step_factor))
    fail("--step-every and --step-factor need --schedule step");
  if (name == "cosine")
    return Cosine{peak, given.schedule_steps, warmup, given.final_lr.value_or(0)};
  if (name == "linear")
    return Linear{peak, given.schedule_steps, warmup, given.final_lr.value_or(0)};
  if (given.schedule_steps || given.final_lr)
    fail("--schedule-steps and --final-lr need --schedule cosine or linear");
  if (name != "step")
    return given.warmup || !name.empty() ? StepDecay{peak, 1, 1, warmup} : LrSchedule();
  if (!given.step_every) fail("--schedule step needs --step-every");
  return StepDecay{peak, *given.step_every, given.step_factor.value_or(0.1), warmup};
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

Optimizer chosen_optimizer(const Settings& given) {
  Optimizer optimizer = optimizer_named(given.optimizer.empty() ? "adamw" : given.optimizer);
  if (given.lr) set_option(optimizer, "lr", *given.lr);
  if (given.weight_decay) set_option(optimizer, "weight_decay", *given.weight_decay);
  if (given.momentum)
    within("--momentum", [&] { set_option(optimizer, "momentum", *given.momentum); });
  for (const std::string& text : given.optimizer_options) {
    for (const auto& [key, value] : settings_in(text)) {
      auto* const muon = std::get_if<Muon>(&optimizer);
      muon != nullptr&& key == "adjust_lr_fn" ? void(muon->adjust_lr_fn = value)
                                              : set_option(optimizer, key, number_in(value, key));
    }
  }
  Groups groups;
  for (const std::string& text : given.groups) {
    const size_t space = text.rfind(' ');
    if (space == std::string::npos)
      fail("a group is a pattern and its options, as in \"*.bias lr=0\", but one is \"{}\"", text);
    groups.emplace_back().first = text.substr(0, space);
    for (const auto& [key, value] : settings_in(text.substr(space + 1)))
      groups.back().second[key] = number_in(value, key);
  }
  std::visit(
      [&](auto& options) {
        options.schedule = chosen_schedule(given, options.lr);
        options.groups = groups;
      },
      optimizer);
  validate(optimizer);
  return optimizer;
}

size_t bytes_in(const std::string& text) {
  const size_t end = std::min(text.find_first_not_of("0123456789.e+"), text.size());
  const double number = as_number(text.substr(0, end)).value_or(-1);
  std::string unit = lowercase(trimmed(std::string_view(text).substr(end)));
  const size_t prefix = unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit[0]);
  if (prefix != std::string::npos) unit.erase(0, 1);
  if (number < 0 || (!unit.empty() && unit != "b" && unit != "ib"))
    fail("--memory-limit must be a size, such as 500MB or 1.5GiB, but is \"{}\"", text);
  const double factor =
      prefix == std::string::npos ? 1 : std::pow(unit == "b" ? 1000 : 1024, prefix + 1);
  return static_cast<size_t>(std::min(number * factor, 0x1p62));
}

LossScale chosen_scale(const Settings& given) {
  const std::string& text = given.loss_scale;
  const std::vector<std::string>& track = given.scale_track;
  const bool has_options = given.scale_initial || given.scale_edge || given.scale_threshold ||
                           given.scale_period || !track.empty();
  if (text.empty() && !has_options) return {};
  if (!text.empty() && text != "auto") {
    if (has_options)
      fail("an option of the automatic scale is given, but --loss-scale is {}", text);
    if (!as_number(text)) fail("--loss-scale must be a number or auto, but is {}", text);
    return *as_number(text);
  }
  AutoLossScale options;
  options.initial = given.scale_initial.value_or(options.initial);
  options.edge = given.scale_edge.value_or(options.edge);
  options.threshold = given.scale_threshold.value_or(options.threshold);
  options.period = given.scale_period.value_or(options.period);
  if (track.size() == 1 && (track[0] == "all" || track[0] == "conv_matmul")) {
    options.track = track[0];
  } else if (!track.empty()) {
    options.track = track;
  }
  return options;
}

}  // namespace

std::optional<double> as_number(std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

TrainerOptions trainer_options(const Settings& given) {
  TrainerOptions options = given.trainer;
  options.loss = chosen_loss(given);
  options.optimizer = chosen_optimizer(given);
  options.choose_lr = given.optimizer.empty() && !given.lr &&
                      std::ranges::none_of(given.optimizer_options, [](const std::string& text) {
                        return settings_in(text).contains("lr");
                      });
  options.precision = precision_named(given.precision);
  options.loss_scale = chosen_scale(given);
  validate(options.loss_scale);
  if (given.memory_limit) options.memory_limit = bytes_in(*given.memory_limit);
  if (given.lora || given.lora_rank || given.lora_alpha || !given.lora_targets.empty())
    options.lora = LoRA{given.lora_rank.value_or(LoRA().rank),
                        given.lora_alpha.value_or(LoRA().alpha), given.lora_targets};
  return options;
}

FitOptions fit_options(const Settings& given) {
  FitOptions options = given.fit;
  options.progress = !given.quiet;
  if (options.checkpoint.empty() &&
      (options.checkpoint_every || (options.resume && options.rescue.empty())))
    fail("{} needs --checkpoint", options.checkpoint_every ? "--checkpoint-every" : "--resume");
  if (given.validation.empty()) return options;
  std::error_code ignored;
  if (!std::filesystem::exists(given.validation, ignored)) {
    const bool is_like_number =
        given.validation.find_first_not_of("0123456789.,%") == std::string::npos;
    options.validation_share = as_number(given.validation);
    if (is_like_number && !options.validation_share) options.validation_share = NAN;
  }
  if (!options.validation_share) options.validation = std::filesystem::path(given.validation);
  if (const double share = options.validation_share.value_or(0.5); !(share > 0 && share < 1))
    fail("--validation must be data, or a share between 0 and 1 such as 0.1, but is {}",
         given.validation);
  return options;
}

}  // namespace onnxgrad::settings
