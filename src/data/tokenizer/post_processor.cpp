// Reading the templates of special tokens, cutting texts to fit, and filling the templates.
#include "data/tokenizer/post_processor.hpp"

#include "core/fail.hpp"

namespace onnxgrad::data::tokenizing {
namespace {

/// From a pair such as ["[SEP]", 102].
int64_t id_in_pair(Settings settings, std::string_view key) {
  const std::vector<Settings> pair = settings[key].list();
  if (pair.size() != 2) fail("\"{}\" must be a token and its id", key);
  return pair[1].count(kMaxId);
}

/// The strategy "longest_first": the shorter text keeps up to half of the room, and the longer one
/// takes the rest. At equal lengths, the second counts as the longer.
void cut_to_fit(std::vector<int64_t>& first, std::vector<int64_t>& second, size_t room) {
  const bool is_first_longer = first.size() > second.size();
  std::vector<int64_t>& shorter = is_first_longer ? second : first;
  std::vector<int64_t>& longer = is_first_longer ? first : second;
  shorter.resize(std::min(shorter.size(), room / 2));
  longer.resize(room - shorter.size());
}

}  // namespace

PostProcessor::PostProcessor(Settings settings) {
  int templates = 0;
  for (const Settings step : settings.steps("processors")) {
    const std::string type = step["type"].text();
    if (type == "ByteLevel") continue;  // It changes only offsets.
    if (++templates > 1) fail("a Sequence of several templates is not supported");
    if (type == "TemplateProcessing") {
      single_ = read_template(step["single"], step["special_tokens"]);
      pair_ = read_template(step["pair"], step["special_tokens"]);
    } else if (type == "BertProcessing" || type == "RobertaProcessing") {
      const int64_t cls = id_in_pair(step, "cls"), sep = id_in_pair(step, "sep");
      const int64_t second_type = type == "BertProcessing" ? 1 : 0;
      pair_ = single_ = {{cls, 0}, {kFirst, 0}, {sep, 0}};
      if (type == "RobertaProcessing") pair_.push_back({sep, 0});
      pair_.push_back({kSecond, second_type});
      pair_.push_back({sep, second_type});
    } else {
      step.refuse();
    }
  }
}

std::vector<PostProcessor::Item> PostProcessor::read_template(Settings items,
                                                              Settings special_tokens) {
  constexpr size_t kMaxItems = 1024;
  std::vector<Item> all;
  for (const Settings item : items.list()) {
    if (const Settings text = item["Sequence"]) {
      all.push_back(
          {text["id"].choice({"A", "B"}) == 0 ? kFirst : kSecond, text["type_id"].count(kMaxId)});
    } else {
      const Settings token = item["SpecialToken"];
      const std::string name = token["id"].text();
      for (const Settings id : special_tokens[name]["ids"].list())
        all.push_back({id.count(kMaxId), token["type_id"].count(kMaxId)});
    }
    if (all.size() > kMaxItems) fail("a template may have at most {} tokens", kMaxItems);
  }
  return all;
}

Encoding PostProcessor::apply(std::vector<int64_t> first,
                              std::optional<std::vector<int64_t>> second,
                              int64_t max_length) const {
  const bool is_pair = second.has_value();
  const std::vector<Item>& items = is_pair ? pair_ : single_;
  const auto uses_of = [&](int64_t id) {
    return std::count_if(items.begin(), items.end(), [&](Item item) { return item.id == id; });
  };
  if (uses_of(kFirst) != 1 || uses_of(kSecond) != (is_pair ? 1 : 0))
    fail("the template \"{}\" must hold each text once", is_pair ? "pair" : "single");
  const int64_t specials = std::ssize(items) - (is_pair ? 2 : 1);
  if (max_length < specials)
    fail("a length of {} leaves no room for the {} special tokens", max_length, specials);
  if (!is_pair) second.emplace();

  Encoding result;
  result.was_cut = std::ssize(first) + std::ssize(*second) > max_length - specials;
  if (result.was_cut) cut_to_fit(first, *second, max_length - specials);
  result.ids.reserve(first.size() + second->size() + specials);
  result.type_ids.reserve(result.ids.capacity());
  for (const Item& item : items) {
    if (item.id >= 0) {
      result.ids.push_back(item.id);
    } else {
      const std::vector<int64_t>& text = item.id == kFirst ? first : *second;
      result.ids.insert(result.ids.end(), text.begin(), text.end());
    }
    result.type_ids.resize(result.ids.size(), item.type_id);
  }
  return result;
}

}  // namespace onnxgrad::data::tokenizing
