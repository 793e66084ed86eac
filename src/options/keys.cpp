// Builds the list of keys: the options that the command line takes as flags, and C as strings. Most
// come from the schema. Those written out here have a small syntax of their own, or choose a kind
// of optimizer, loss or schedule.
#include "core/fail.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "options/settings.hpp"

namespace onnxgrad::settings {
namespace {

using Takes = Key::Takes;

/// A key that is given again adds to a list, and replaces anything else.
OptionValue extended(const Option& option, const OptionValue& before, OptionValue more) {
  return std::visit(
      [&]<class T>(T& added) -> OptionValue {
        if constexpr (std::is_same_v<T, std::vector<double>> ||
                      std::is_same_v<T, std::vector<std::string>>) {
          const T* earlier = std::get_if<T>(&before);
          if (earlier != nullptr && option.parts.empty())
            added.insert(added.begin(), earlier->begin(), earlier->end());
        }
        return std::move(added);
      },
      more);
}

class KeyList {
 public:
  std::vector<Key> keys;

  void add(const Field& field) {
    static constexpr std::array kPlaceholders{"",     "INT", "SIZE", "NUMBER", "TEXT", "FILE",
                                              "CHAR", "N,N", "N,N",  "NAME",   "NAME"};
    if (field.key().empty() || std::ranges::count(keys, field.key(), &Key::name) > 0) return;
    const Takes takes = field.type == Option::Flag      ? Takes::Nothing
                        : field.type < Option::Integers ? Takes::One
                        : field.type < Option::Names || field.rules.takes_commas
                            ? Takes::OneEachTime
                            : Takes::Several;
    keys.push_back({field.key(), field.topic, takes,
                    field.rules.takes_commas ? "A,B,C" : kPlaceholders[field.type],
                    field.full_help(), [field](const std::string& text) {
                      field.set(field.checked(extended(field, field.get(), field.parsed(text))));
                    }});
  }

  /// Keys that set the members of `options`.
  template <class Options>
  void add_members(Options& options) {
    for (const Field& field : fields_of(options)) add(field);
  }

  /// A key that only records its value in `noted`, since another key chooses the kind that it
  /// applies to, and may come later.
  void add_noted(const Option& option, OptionValues& noted) {
    add({option,
         [&noted, name = option.name] { return noted.has(name) ? noted.at(name) : OptionValue(); },
         [&noted, name = option.name](const OptionValue& value) { noted[name] = value; }});
  }
  template <class Options>
  void add_noted_members(OptionValues& noted) {
    Options defaults{};
    for (const Field& field : fields_of(defaults)) add_noted(field, noted);
  }

  /// A key for a member of Settings itself, which no `describe` lists.
  template <class Member>
  void add_own(Topic topic, const char* name, Member& member, const std::string& help,
               OptionRules rules = {}) {
    FieldList list;
    list.topic(topic);
    list.add(name, member, help.c_str(), std::move(rules));
    add(list.fields[0]);
  }

  void add_repeated(Topic topic, const char* name, Takes takes, const char* placeholder,
                    std::vector<std::string>& all, const std::string& help) {
    keys.push_back({name, topic, takes, placeholder, help,
                    [&all](const std::string& text) { all.push_back(text); }});
  }
};

std::string names_of(const std::vector<const Kind*>& kinds) {
  std::vector<std::string> names;
  for (const Kind* kind : kinds) {
    if (!std::ranges::any_of(kind->options,
                             [](const Option& each) { return each.rules.is_required; }))
      names.push_back(kind->name);
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

void add_optimizer(KeyList& list, Settings& given) {
  constexpr Topic kTopic = Topic::Optimizer;
  list.add_own(kTopic, "optimizer", given.optimizer,
               fmt::format("One of {}. By default, adamw at a rate that suits the weights.",
                           names_of(optimizer_kinds())));
  for (const Kind* kind : optimizer_kinds()) {
    for (Option option : kind->options) {
      option.topic = kTopic;
      option.initial = {};
      option.help += " Each optimizer has its own default.";
      list.add_noted(option, given.optimizer_options);
    }
  }
  list.add_repeated(kTopic, "optimizer-option", Takes::OneEachTime, "KEY=VALUE",
                    given.optimizer_pairs,
                    "Any other options of the optimizer, as in nesterov,beta2=0.99.");
  list.add_repeated(kTopic, "group", Takes::Pair, "PATTERN KEY=VALUE", given.groups,
                    "Other options for what a pattern matches, as in '*.bias' weight_decay=0.");
  list.add_own(kTopic, "schedule", given.schedule, "How the rate falls.",
               {.choices = {"constant", "cosine", "linear", "step"}});
  list.add_noted_members<Cosine>(given.schedule_options);
  list.add_noted_members<StepDecay>(given.schedule_options);
}

void add_loss(KeyList& list, Settings& given) {
  list.add_repeated(Topic::Loss, "loss", Takes::OneEachTime, "TEXT", given.losses,
                    fmt::format("One of {}, or output:NAME for a loss that the graph computes, or "
                                "graph:FILE for one that "
                                "another model does. Repeat it for a sum, each as in "
                                "0.5*mse,output=boxes,labels=targets.",
                                names_of(loss_kinds())));
  for (const Kind* kind : loss_kinds()) {
    for (Option option : kind->options) {
      option.topic = Topic::Loss;
      if (kind->name != "auto") option.help = fmt::format("{}: {}", kind->name, option.help);
      list.add_noted(option, given.loss_options);
    }
  }
}

}  // namespace

std::vector<Key> keys_of(Settings& settings) {
  KeyList list;
  list.add_members(settings.load);
  list.keys.push_back({"conv", Topic::Loading, Takes::OneEachTime, "KEY=VALUE",
                       "partials=float or half, and algorithm=auto or direct.",
                       [&conv = settings.load.conv](std::string text) {
                         const std::string key = take_until(text, '=');
                         conv.set(key, text);
                       }});
  list.add_members(settings.dataset);
  list.add_members(settings.fit);
  list.add_members(settings.predict);
  list.add_own(Topic::Fitting, "validation", settings.validation,
               "Data to evaluate on after each epoch, or a fraction to hold out, such as 0.1, or "
               "last:0.1 for the end of the data.");
  list.add_own(Topic::Fitting, "quiet", settings.quiet, "Show no progress.");
  add_optimizer(list, settings);
  add_loss(list, settings);
  list.add_members(settings.trainer);
  list.add_own(Topic::Selection, "lora", settings.lora,
               "Train LoRA adapters. Any of their options says so too.");
  list.add_noted_members<LoRA>(settings.lora_options);
  list.add_own(Topic::Precision, "loss_scale", settings.loss_scale,
               "A number, or auto. By default, auto for fp16, and else none.");
  list.add_noted_members<AutoLossScale>(settings.scale_options);
  // Some of these have the names of other topics' keys, which no command takes along with them.
  KeyList generating;
  generating.add_members(settings.generate);
  list.keys.insert(list.keys.end(), generating.keys.begin(), generating.keys.end());
  std::ranges::stable_sort(list.keys, {}, &Key::topic);
  return std::move(list.keys);
}

std::string_view heading_of(Topic topic) {
  constexpr std::array kHeadings{
      "Model", "Data",          "Data",      "Run",      "Run",        "Optimizer", "Step",
      "Loss",  "What to train", "Precision", "Replicas", "Generating", "Predicting"};
  return kHeadings.at(static_cast<size_t>(topic));
}

std::string with_keys_for_flags(std::string message) {
  Settings unused;
  const std::vector<Key> keys = keys_of(unused);
  for (size_t at = message.find("--"); at != std::string::npos; at = message.find("--", at + 1)) {
    const size_t end = message.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-", at);
    std::string name = message.substr(at + 2, end - at - 2);
    const bool starts_word = at == 0 || message[at - 1] == ' ' || message[at - 1] == '(';
    if (!starts_word || std::ranges::count(keys, name, &Key::name) == 0) continue;
    std::ranges::replace(name, '-', '_');
    message.replace(at, name.size() + 2, name);
  }
  return message;
}

}  // namespace onnxgrad::settings
