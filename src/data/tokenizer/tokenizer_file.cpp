// A SAX reader for tokenizer.json, and checked access to the settings in it.
#include "data/tokenizer/tokenizer_file.hpp"

#include <cmath>

#include "core/fail.hpp"

namespace onnxgrad::data::tokenizing {
namespace {

using Json = nlohmann::json;

/// `tokenizers` reads a decimal as an integer over a power of ten, which can be off by one in the
/// last place. That bit decides between Unigram's paths of equal score, so it is kept.
double score_as_read_by_tokenizers(std::string_view decimal, double nearest) {
  uint64_t digits = 0;
  int places = -1;
  for (const char each : decimal.substr(decimal.starts_with('-') ? 1 : 0)) {
    if (each == 'e' || each == 'E' || digits >= UINT64_MAX / 10) return nearest;
    if (each < '0' || each > '9') {
      places = 0;
    } else {
      digits = 10 * digits + (each - '0');
      places += places >= 0;
    }
  }
  return std::copysign(static_cast<double>(digits) / std::pow(10.0, std::max(places, 0)), nearest);
}

/// Builds the tree of settings, but diverts the rows of "vocab" and "merges" into flat lists.
class FileReader {
 public:
  explicit FileReader(TokenizerFile& file) : file_(file) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool binary(Json::binary_t&) { return add(nullptr); }
  bool number_integer(int64_t value) { return table_ == Scores ? add_score(value) : add(value); }
  bool number_float(double value, const std::string& decimal) {
    return table_ == Scores ? add_score(score_as_read_by_tokenizers(decimal, value)) : add(value);
  }
  bool number_unsigned(uint64_t value) {
    if (table_ == Scores) return add_score(value);
    return table_ == Ids ? add_id(value) : add(value);
  }

  bool string(std::string& value) {
    if (table_ == Scores && column_ == 0) {
      file_.tokens.add(value);
      ++column_;
      return add_id(file_.ids.size());
    }
    if (table_ != Merges) return add(value);
    if (column_ != kOutsideRow) {
      file_.merges.add(value);
      ++column_;
    } else if (!value.starts_with("#version")) {  // The older form, "left right".
      const size_t space = value.find(' ');
      if (space == std::string::npos || space != value.rfind(' ')) bad_row();
      file_.merges.add(std::string_view(value).substr(0, space));
      file_.merges.add(std::string_view(value).substr(space + 1));
    }
    return true;
  }

  bool key(std::string& name) {
    if (table_ == Ids) {
      file_.tokens.add(name);
    } else {
      if (open_.back()->contains(name)) fail("the key \"{}\" appears twice", name);
      if (open_.size() == 1) is_in_model_ = name == "model";
      key_ = name;
    }
    return true;
  }

  bool start_object(size_t) { return open(Json::object()); }
  bool end_object() { return close(); }
  bool start_array(size_t) {
    if (table_ == None) return open(Json::array());
    if (table_ == Ids || column_ != kOutsideRow) bad_row();
    column_ = 0;
    return true;
  }
  bool end_array() {
    if (column_ == kOutsideRow) return close();
    if (column_ != 2) bad_row();
    column_ = kOutsideRow;
    return true;
  }

  static bool parse_error(size_t position, const std::string&, const Json::exception&) {
    fail("not valid JSON, at byte {}", position);
  }

 private:
  static constexpr int kOutsideRow = -1;

  [[noreturn]] void bad_row() const {
    if (table_ == Merges) fail("model: merge {} is not a pair of tokens", file_.merges.size() / 2);
    fail("model: \"vocab\" must hold tokens with their {}", table_ == Ids ? "ids" : "scores");
  }

  Json& place(Json value) {
    if (table_ != None) bad_row();
    if (open_.empty()) return file_.settings = std::move(value);
    Json& parent = *open_.back();
    return (parent.is_array() ? parent.emplace_back() : parent[key_]) = std::move(value);
  }
  bool add(Json value) {
    place(std::move(value));
    return true;
  }
  bool add_id(uint64_t id) {
    if (id > kMaxId) fail("model: \"vocab\" has the id {}, and the limit is {}", id, kMaxId);
    file_.ids.push_back(static_cast<int32_t>(id));
    return true;
  }
  bool add_score(double score) {
    if (column_++ != 1) bad_row();
    file_.scores.push_back(score);
    return true;
  }

  bool open(Json empty) {
    if (open_.size() == 32) fail("the JSON is nested too deeply");
    const bool is_list = empty.is_array();
    open_.push_back(&place(std::move(empty)));
    if (open_.size() == 3 && is_in_model_ && open_[1]->is_object()) {
      if (key_ == "vocab") table_ = is_list ? Scores : Ids;
      if (key_ == "merges" && is_list) table_ = Merges;
    }
    return true;
  }
  bool close() {
    table_ = None;
    open_.pop_back();
    return true;
  }

  TokenizerFile& file_;
  std::vector<Json*> open_;
  std::string key_;
  bool is_in_model_ = false;
  enum { None, Ids, Scores, Merges } table_ = None;
  int column_ = kOutsideRow;
};

}  // namespace

TokenizerFile read_tokenizer_file(std::string_view json) {
  if (json.size() > 1 << 30) fail("the file is larger than 1 GiB");
  TokenizerFile file;
  FileReader reader(file);
  Json::sax_parse(json, &reader);
  return file;
}

void Settings::expect(bool is_met, std::string_view what) const {
  if (!is_met) fail("\"{}\" {} be {}", key_, *this ? "must" : "is missing, and must", what);
}

Settings Settings::operator[](std::string_view key) const {
  static const Json missing;
  expect_object();
  const auto member = value_->find(key);
  return member == value_->end() ? Settings(missing, key) : Settings(*member, member.key());
}

std::string Settings::text(std::optional<std::string_view> fallback) const {
  if (!*this && fallback) return std::string(*fallback);
  expect(value_->is_string(), "a string");
  return value_->get<std::string>();
}

std::string Settings::letter() const {
  std::string value = text();
  expect(!value.empty() && letter_at(value, 0).size == value.size(), "one character");
  return value;
}

bool Settings::flag(std::optional<bool> fallback) const {
  if (!*this && fallback) return *fallback;
  expect(value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

double Settings::number(std::optional<double> fallback) const {
  if (!*this && fallback) return *fallback;
  expect(value_->is_number(), "a number");
  return value_->get<double>();
}

int64_t Settings::count(int64_t most) const {
  expect(value_->is_number_unsigned() && value_->get<uint64_t>() <= static_cast<uint64_t>(most),
         fmt::format("a whole number from 0 to {}", most));
  return value_->get<int64_t>();
}

std::vector<Settings> Settings::list() const {
  expect(is_list(), "a list");
  std::vector<Settings> items;
  for (const Json& item : *value_) items.emplace_back(item, key_);
  return items;
}

int Settings::choice(const std::vector<std::string>& names,
                     std::optional<std::string_view> fallback) const {
  const std::string name = text(fallback);
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end())
    fail("\"{}\" is \"{}\", and must be one of {}", key_, name, quoted_list(names));
  return static_cast<int>(found - names.begin());
}

std::vector<Settings> Settings::steps(std::string_view key) const {
  constexpr size_t kMaxSteps = 100;
  if (!*this) return {};
  if ((*this)["type"].text() != "Sequence") return {*this};
  std::vector<Settings> all;
  for (const Settings item : (*this)[key].list()) {
    for (const Settings step : item.steps(key)) all.push_back(step);
  }
  if (all.size() > kMaxSteps) fail("a Sequence may have at most {} steps", kMaxSteps);
  return all;
}

void Settings::refuse() const { fail("the type \"{}\" is not supported", (*this)["type"].text()); }

}  // namespace onnxgrad::data::tokenizing
