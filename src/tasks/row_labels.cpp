// A CSV cell is always text, and JSON may have either, so labels are compared as text.
#include "tasks/row_labels.hpp"

#include <cmath>
#include <set>

#include "core/checksum.hpp"
#include "core/text.hpp"
#include "data/tables/csv.hpp"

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

/// Splits labels such as "cat;dog", if most of their parts also come in other labels. Otherwise the
/// mark is a part of a class's name. Returns whether it did.
bool split_labels(std::vector<std::vector<std::string>>& values, char mark, bool is_expected) {
  const auto parts_of = [&](std::string label) {
    std::vector<std::string> parts;
    while (!label.empty()) parts.emplace_back(trimmed(take_until(label, mark)));
    std::erase(parts, "");
    return parts;
  };
  std::set<std::string> labels, in_lists;
  for (const std::vector<std::string>& own : values) labels.insert(own.begin(), own.end());
  std::map<std::string, int> uses;
  for (const std::string& label : labels) {
    const std::vector<std::string> parts = parts_of(label);
    for (const std::string& part : parts) ++uses[part];
    if (parts.size() > 1) in_lists.insert(parts.begin(), parts.end());
  }
  const int64_t shared =
      std::ranges::count_if(in_lists, [&](const std::string& part) { return uses.at(part) > 1; });
  if (in_lists.empty() || (2 * shared <= std::ssize(in_lists) && !(is_expected && mark != ' ')))
    return false;
  for (std::vector<std::string>& own : values) own = own.empty() ? own : parts_of(own[0]);
  return true;
}

/// A path is relative to the list, to an images/ beside it, or else to the working folder.
data::ImageFiles listed_images(const RowJob& job) {
  data::ImageFiles found{job.dataset.path.parent_path()};
  found.files.resize(job.rows.size());
  job.rows.each([&](int64_t index, const data::Json& row) {
    std::string given = data::text_of(row, job.rows.text_keys()[0]);
    std::ranges::replace(given, '\\', '/');
    found.files[index] = found.root / given;
    for (const std::filesystem::path& path :
         {found.root / given, found.root / "images" / given, std::filesystem::path(given)}) {
      if (std::error_code ignored; !exists(path, ignored)) continue;
      found.files[index] = path;
      break;
    }
  });
  return found;
}

}  // namespace

RowLabels::RowLabels(const data::TextRows& rows, bool is_multi_label) : values(rows.size()) {
  if (rows.label_keys().empty()) fail("say which key holds the labels, with --label");
  std::vector<uint8_t> has_list(rows.size());
  rows.each([&](int64_t index, const data::Json& row) {
    for (const std::string& key : rows.label_keys()) {
      if (is_multi_label && rows.label_keys().size() == 1 && row.contains(key) &&
          row.at(key).is_null())
        continue;
      const data::Json& value = data::field_of(row, key);
      has_list[index] = has_list[index] != 0 || value.is_array() ? 1 : 0;
      for (const data::Json& each : value.is_array() ? value : data::Json::array({value}))
        values[index].push_back(label_text(each, key));
    }
  });
  are_lists = rows.label_keys().size() > 1 || std::ranges::count(has_list, 1) > 0;
  const auto is_numeric = [](const std::vector<std::string>& own) {
    return std::ranges::all_of(
        own, [](const std::string& label) { return number_of_label(label).has_value(); });
  };
  for (const char mark : std::string_view(is_multi_label ? "|;, " : "|;,"))
    are_lists = are_lists || split_labels(values, mark, is_multi_label);
  const auto has_any = [&](const auto& holds) {
    return std::ranges::any_of(values,
                               [&](const auto& own) { return std::ranges::any_of(own, holds); });
  };
  are_vectors =
      are_lists &&
      std::ranges::all_of(
          values,
          [&](const auto& own) { return own.size() == values[0].size() && is_numeric(own); }) &&
      has_any([&](const std::string& label) {
        return rows.label_keys().size() > 1 ? label != "0" && label != "1"
                                            : label.find_first_of(".-") != std::string::npos;
      });
  are_numbers = !are_lists && 2 * std::ranges::count_if(values, [](const auto& own) {
                                return !own.empty() && number_of_label(own[0]).has_value();
                              }) > rows.size();
}

const RowLabels& RowJob::labels() const {
  if (!parsed_labels) parsed_labels = std::make_shared<RowLabels>(rows, is_multi_label);
  return *parsed_labels;
}

std::vector<double> RowLabels::numbers(const data::TextRows& rows) const {
  std::vector<double> numbers;
  const size_t count = are_vectors ? values[0].size() : 1;
  for (int64_t row = 0; row < std::ssize(values); ++row) {
    for (size_t i = 0; i < count; ++i) {
      const std::optional<double> number =
          values[row].size() == count ? number_of_label(values[row][i]) : std::nullopt;
      if (!number)
        fail("{}: the label must be one number, but is {}", rows.place(row),
             quoted_list(values[row]));
      numbers.push_back(*number);
    }
  }
  return numbers;
}

data::Samples labelled_samples(const RowJob& job, const data::Wanted& wanted, const Tensor& labels,
                               const std::vector<std::string>& classes) {
  if (job.text_model != nullptr && job.model().kind == TextModel::Encoder && wanted.takes_classes)
    fail("the model has no head for these labels: train it first, or give it one with --classes");
  data::Samples samples{.count = job.rows.size(), .preprocessing = wanted.preprocessing};
  samples.preprocessing.classes = classes;
  if (wanted.inputs.empty()) return samples;
  const std::string summary = classes.empty() ? "" : ", in the classes " + quoted_list(classes);
  if (job.text_model == nullptr) {
    data::ImageFiles images = listed_images(job);
    if (labels.defined()) images.check();
    return samples_of_images(
        samples, images,
        {.table = labels, .checksum = labels.defined() ? crc_of(labels) : 0, .summary = summary},
        job.dataset, wanted);
  }
  samples = data::samples_of_tokens(encode_rows(job), labels, job.model().padding, wanted);
  samples.preprocessing.classes = classes;
  samples.summary += summary;
  return samples;
}

}  // namespace onnxgrad
