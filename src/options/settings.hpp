// Options by key and as text, as the command line and the C interface take them.
#pragma once

#include "onnxgrad/trainer.hpp"
#include "options/schema.hpp"

namespace onnxgrad::settings {

using Topic = OptionTopic;

/// The values of all keys given so far. Whether they are consistent is checked only by
/// `trainer_options` and `fit_options`.
struct Settings {
  LoadOptions load;
  Dataset dataset;
  TrainerOptions trainer;
  FitOptions fit;
  GenerateOptions generate;
  PredictOptions predict;

  // Keys that choose a kind, each with the options that were given for whichever that is.
  std::vector<std::string> losses;
  OptionValues loss_options;
  std::string optimizer;
  OptionValues optimizer_options;
  std::vector<std::string> optimizer_pairs, groups;  // As KEY=VALUE,KEY=VALUE.
  std::string schedule;
  OptionValues schedule_options;
  bool lora = false;
  OptionValues lora_options;
  std::string loss_scale;
  OptionValues scale_options;

  std::string validation;
  bool quiet = false;
};

struct Key {
  /// How many words follow the flag on a command line. With Several, `set` is called once for each
  /// word. With Pair, it is called once, with both words joined by a space.
  enum class Takes : uint8_t { Nothing, One, OneEachTime, Several, Pair };

  std::string name;  // With hyphens.
  Topic topic;
  Takes takes;
  std::string placeholder, help;
  /// Replaces the value, or adds to a list. A bad one changes nothing.
  std::function<void(const std::string&)> set;
};

/// All keys, each of which writes to `settings`.
std::vector<Key> keys_of(Settings& settings);
/// The heading of a topic's keys, in `--help` and on the reference page.
std::string_view heading_of(Topic topic);
/// `message` with each flag that it names, such as `--batch-size`, spelled as C's key,
/// `batch_size`.
std::string with_keys_for_flags(std::string message);

TrainerOptions trainer_options(const Settings& given);
FitOptions fit_options(const Settings& given);
/// From a path, a share such as 0.1, or last:0.1.
void set_validation(FitOptions& options, const std::string& text);

}  // namespace onnxgrad::settings
