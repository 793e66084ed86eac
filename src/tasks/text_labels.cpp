// A CSV cell is always text, and JSON may have either, so labels are compared as text.
#include "tasks/text_labels.hpp"

#include <cmath>

#include "core/text.hpp"
#include "data/tables/csv.hpp"
#include "train/preprocessing.hpp"

namespace onnxgrad {
namespace {

std::optional<double> number_of_label(std::string_view label) {
  return label.find(',') == std::string_view::npos ? data::number_in_cell(label, '.')
                                                   : std::nullopt;
}

std::string label_text(const data::Json& value, const std::string& key) {
  if (value.is_boolean()) return value == true ? "1" : "0";
  if (value.is_number()) return fmt::format("{}", value.get<double>());
  if (!value.is_string())
    fail("\"{}\" must be a class or a number, but is of type {}", key, value.type_name());
  std::string text = composed(trimmed(value.get_ref<const std::string&>()));
  if (text.empty()) fail("\"{}\" is empty", key);
  // Spreadsheets and pandas write 1.0 for the class 1.
  const std::optional<double> number = number_of_label(text);
  const bool is_code = text.find_first_not_of("0123456789") == std::string::npos;  // Such as 007.
  if (number && *number == std::floor(*number) && !is_code) return fmt::format("{}", *number);
  return text;
}

}  // namespace

TextLabels::TextLabels(const data::TextRows& rows) : values(rows.size()) {
  if (rows.label_keys().empty()) fail("say which key holds the labels, with --label");
  std::vector<uint8_t> has_list(rows.size());
  rows.each([&](int64_t index, const data::Json& row) {
    for (const std::string& key : rows.label_keys()) {
      const data::Json& value = data::field_of(row, key);
      has_list[index] = has_list[index] != 0 || value.is_array() ? 1 : 0;
      for (const data::Json& each : value.is_array() ? value : data::Json::array({value}))
        values[index].push_back(label_text(each, key));
    }
  });
  are_lists = rows.label_keys().size() > 1 || std::ranges::count(has_list, 1) > 0;
  are_numbers = !are_lists && 2 * std::ranges::count_if(values, [](const auto& own) {
                                return number_of_label(own[0]).has_value();
                              }) > rows.size();
}

const TextLabels& TextJob::labels() const {
  if (!parsed_labels) parsed_labels = std::make_shared<TextLabels>(rows);
  return *parsed_labels;
}

std::vector<double> TextLabels::numbers(const data::TextRows& rows) const {
  std::vector<double> numbers;
  for (const std::vector<std::string>& own : values) {
    const std::optional<double> number = own.size() == 1 ? number_of_label(own[0]) : std::nullopt;
    if (!number)
      fail("{}: the label must be one number, but is {}", rows.place(std::ssize(numbers)),
           quoted_list(own));
    numbers.push_back(*number);
  }
  return numbers;
}

data::Samples labelled_samples(const TextJob& job, const data::Wanted& wanted, const Tensor& labels,
                               const std::vector<std::string>& classes) {
  if (job.model.kind == TextModel::Encoder && wanted.takes_classes)
    fail("the model has no head for these labels: train it first, or give it one with --classes");
  data::Samples samples{.count = job.rows.size()};
  if (!wanted.inputs.empty())
    samples = data::samples_of_tokens(encode_rows(job), labels, job.model.padding, wanted);
  samples.preprocessing.classes = classes;
  if (!classes.empty()) samples.summary += ", in the classes " + quoted_list(classes);
  return samples;
}

std::vector<std::string> names_of_classes(const TextModel& model, int64_t count) {
  if (model.kind != TextModel::Classifier) fail("the model has no head yet: train it first");
  std::vector<std::string> names =
      model.model.use([&] { return preprocessing_of(model.model.proto).classes; });
  while (std::ssize(names) < count) names.push_back(std::to_string(names.size()));
  return names;
}

}  // namespace onnxgrad
