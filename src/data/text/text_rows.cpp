// The usual keys are those of TRL, mlx-lm and sentence-transformers.
#include "data/text/text_rows.hpp"

#include <mutex>

#include "core/fail.hpp"
#include "core/file_kinds.hpp"
#include "core/interrupt.hpp"
#include "core/platform/files.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "core/thread_pool.hpp"
#include "data/images/image_files.hpp"
#include "data/tables/column_kinds.hpp"

namespace onnxgrad::data {
namespace {

using Keys = std::vector<std::string>;

/// The first of these that a row has in full is taken.
const std::vector<Keys> kUsualTextKeys{{"messages"},
                                       {"prompt", "completion"},
                                       {"anchor", "positive", "negative"},
                                       {"anchor", "positive"},
                                       {"sentence1", "sentence2"},
                                       {"text", "text_pair"},
                                       {"text"},
                                       {"prompt"}};
const Keys kUsualLabelKeys{"label", "labels", "score"};

Keys column_names_for(const Dataset& dataset) {
  Keys names = kUsualLabelKeys;
  for (const Keys& keys : kUsualTextKeys) names.insert(names.end(), keys.begin(), keys.end());
  for (const Keys* keys : {&dataset.text, &dataset.label})
    names.insert(names.end(), keys->begin(), keys->end());
  return names;
}

/// A list as JSON, or of words as pandas writes it: ['a', 'b']. Any other cell stays a text.
Json list_in_cell(const std::string& cell) {
  if (!cell.starts_with('[') || !cell.ends_with(']')) return cell;
  std::string json = cell;
  if (!Json::accept(json)) std::ranges::replace(json, '\'', '"');
  return Json::accept(json) ? parse_json(json) : Json(cell);
}

}  // namespace

TextRows::TextRows(const Dataset& dataset, Of kind) {
  const bool by_line = kind != Of::Documents;
  const std::string bytes = dataset.table ? *dataset.table : InputFile(dataset.path).read_all();
  if (!dataset.table) refuse_other_kinds(bytes, "a file of text");
  std::string storage;
  text_ = std::make_shared<std::string>(decoded_text(bytes, storage));
  const std::string_view text = *text_, content = trimmed(text);
  if (text.find('\0') != std::string_view::npos) fail("it is not text: save it as UTF-8");
  const std::string extension = lowercase(dataset.path.extension().string());
  const bool is_plain = extension == ".txt" || extension == ".md",
             is_json = extension.find("json") != std::string::npos;
  char separator = dataset.table ? ',' : dataset.separator;
  // A spreadsheet's "Unicode text" is a table with tabs, and a header on its first line.
  const std::string_view first_line = content.substr(0, content.find_first_of("\r\n"));
  const bool may_be_table = !is_plain || !dataset.label.empty() || !dataset.text.empty();
  // Prose is full of commas and spaces, so only the header can show the separator.
  if (!is_json && separator == '\0' &&
      (may_be_table || (by_line && first_line.find('\t') != first_line.npos)))
    separator = separator_by_header(may_be_table ? text : first_line, column_names_for(dataset));
  // A path has none of these marks, so any on the first line is the separator.
  if (const size_t mark = first_line.find_first_of(",;\t");
      kind == Of::Paths && !is_json && separator == '\0' && mark != first_line.npos)
    separator = first_line[mark];
  if (is_json && content.starts_with('[') && content.ends_with(']')) {
    unit_ = "row";
    for (Json& row : parse_json(content)) rows_.push_back({size() + 1, {}, std::move(row)});
  } else if (is_json) {
    read_lines(text, true);
  } else if (!is_plain || separator != '\0') {
    read_csv(text, dataset, separator != '\0' ? separator : extension == ".tsv" ? '\t' : ',', kind);
  } else if (by_line) {
    read_lines(text, false);
  } else if (!content.empty()) {
    is_document_ = true;
    std::string whole(text);
    if (whole.find("\r\n") != std::string::npos) std::erase(whole, '\r');
    rows_.push_back({1, {}, {{"text", std::move(whole)}}});
  }
  if (rows_.empty()) fail("it has no rows");
  kind == Of::Paths ? find_path_key(dataset) : find_keys(dataset);
}

TextRows::TextRows(const std::vector<std::string>& texts) : unit_("text"), text_keys_{"text"} {
  for (const std::string& text : texts) rows_.push_back({size() + 1, {}, {{"text", text}}});
}

void TextRows::read_lines(std::string_view text, bool are_json) {
  for (int64_t line = 1; !text.empty(); ++line) {
    const size_t end = std::min(text.find_first_of("\r\n"), text.size());
    if (const std::string_view own = trimmed(text.substr(0, end)); !own.empty())
      rows_.push_back(are_json ? Row{line, own} : Row{line, {}, {{"text", own}}});
    text.remove_prefix(std::min(end + (text.substr(end).starts_with("\r\n") ? 2 : 1), text.size()));
  }
}

void TextRows::read_csv(std::string_view text, const Dataset& dataset, char separator, Of kind) {
  const Keys usual = column_names_for(dataset);
  CsvFile file(
      text,
      {.path = {}, .separator = separator, .decimal = dataset.decimal, .table = dataset.table},
      usual);
  Keys names = file.names();
  for (const std::string& name : usual) {
    if (const std::optional<size_t> column = file.find(name)) names[*column] = name;
  }
  for (const std::string& name : dataset.label) names[file.column(name)] = name;
  std::vector<size_t> labels;
  for (size_t i = 0; i < names.size(); ++i) {
    // Beside paths, any column may turn out to hold the labels.
    if ((kind == Of::Paths && dataset.label.empty()) ||
        contains(dataset.label.empty() ? kUsualLabelKeys : dataset.label, names[i]))
      labels.push_back(i);
  }
  file.find_decimal_mark(labels);
  file.each_row([&](const CsvFile::Row& row) {
    Json& cells = rows_.emplace_back(Row{row.line, {}, Json::object()}).value;
    for (size_t i = 0; i < names.size(); ++i) {
      if (names[i].empty()) continue;
      std::string cell(row[i]);
      std::erase(cell, '\r');
      if (cell.empty()) {
        cells[names[i]] = nullptr;
      } else if (contains(labels, i) && is_number(cell) &&
                 number_in_cell(cell, '.') != file.number(row, i)) {
        cells[names[i]] = file.number(row, i);  // It has a decimal comma.
      } else {
        cells[names[i]] =
            contains(labels, i) || names[i] == "messages" ? list_in_cell(cell) : Json(cell);
      }
    }
    return true;
  });
}

void TextRows::find_keys(const Dataset& dataset) {
  visit_row(0, [&](int64_t /*index*/, const Json& row) {
    Keys all;
    for (const auto& entry : row.items()) {
      if (!contains(dataset.ignore, entry.key())) all.push_back(entry.key());
    }
    const auto has = [&](const std::string& key) { return contains(all, key); };
    label_keys_ = dataset.label;
    if (const auto usual = std::ranges::find_if(kUsualLabelKeys, has);
        label_keys_.empty() && usual != kUsualLabelKeys.end())
      label_keys_ = {*usual};
    text_keys_ = dataset.text;
    for (const Keys& usual : kUsualTextKeys) {
      if (text_keys_.empty() && std::ranges::all_of(usual, has)) text_keys_ = usual;
    }
    for (int i = 1; dataset.text.empty() && contains(text_keys_, "positive") &&
                    has(fmt::format("negative_{}", i));
         ++i)
      text_keys_.push_back(fmt::format("negative_{}", i));
    if (dataset.text.empty() && text_keys_ == Keys{"text"}) absent_keys_ = {"text_pair"};
    if (dataset.text.empty() && text_keys_ == Keys{"anchor", "positive"})
      absent_keys_ = {"negative", "negative_1"};
    std::erase_if(absent_keys_,
                  [&](const std::string& key) { return contains(dataset.ignore, key); });
    if (!text_keys_.empty()) return;
    // The only text of a row is taken, but not beside a list: there it may be the id of a chat.
    bool has_list = false;
    for (const std::string& key : all) {
      const Json& value = row.at(key);
      has_list = has_list || (value.is_structured() && !contains(label_keys_, key));
      if (!contains(label_keys_, key) && value.is_string() && !is_number(value.get<std::string>()))
        text_keys_.push_back(key);
    }
    if (text_keys_.size() != 1 || has_list)
      fail("say which keys hold the texts, with --text: there are {}", quoted_list(all));
  });
}

void TextRows::find_path_key(const Dataset& dataset) {
  visit_row(0, [&](int64_t /*index*/, const Json& row) {
    Keys others;
    bool are_flags = true;
    for (const auto& [key, value] : row.items()) {
      if (contains(dataset.ignore, key)) continue;
      const std::string text = value.is_string() ? value.get<std::string>() : value.dump();
      if (text_keys_.empty() && is_image_name(text)) {
        text_keys_ = {key};
      } else if (!is_id_name(key)) {
        others.push_back(key);
        are_flags = are_flags && (number_in_cell(text, '.') == 0 || number_in_cell(text, '.') == 1);
      }
    }
    if (text_keys_.empty()) fail("none of {} is the path of an image", quoted_list(others));
    label_keys_ = dataset.label;
    for (const char* usual : {"label", "labels", "target"}) {
      if (label_keys_.empty() && contains(others, usual)) label_keys_ = {usual};
    }
    if (label_keys_.empty() && (others.size() == 1 || are_flags)) label_keys_ = others;
  });
}

std::string TextRows::place(int64_t index) const {
  return fmt::format("{} {}", unit_, rows_[index].line);
}

void TextRows::visit_row(int64_t index,
                         const std::function<void(int64_t, const Json&)>& visit) const {
  within(place(index), [&] {
    const Row& row = rows_[index];
    const Json parsed = row.source.empty() ? Json() : parse_json(row.source);
    const Json& value = row.source.empty() ? row.value : parsed;
    if (!value.is_object())
      fail("each row must be a JSON object, but this is of type {}", value.type_name());
    for (const std::string& key : absent_keys_) {
      if (!member(value, key).is_null())
        fail("it has a \"{0}\", but the first row has none. Give each row one, or --ignore {0}",
             key);
    }
    visit(index, value);
  });
}

void TextRows::each(const std::function<void(int64_t, const Json&)>& visit) const {
  constexpr int64_t kRowsOfTask = 32, kRowsOfRound = 8192;  // Ctrl-C is seen between rounds.
  std::mutex mutex;
  std::map<int64_t, std::string> faults;
  for (int64_t start = 0; start < size(); start += kRowsOfRound) {
    poll_interrupt();
    const int64_t end = std::min(start + kRowsOfRound, size()),
                  tasks = ceil_div(end - start, kRowsOfTask);
    run_without_pool(tasks, tasks, [&](int64_t task) {
      int64_t index = start + task * kRowsOfTask;
      try {
        for (const int64_t last = std::min(index + kRowsOfTask, end); index < last; ++index)
          visit_row(index, visit);
      } catch (const Error& error) {
        const std::lock_guard lock(mutex);
        faults[index] = error.what();
      }
    });
    if (!faults.empty()) fail("{}", faults.begin()->second);
  }
}

const Json& field_of(const Json& row, const std::string& key) {
  if (const Json& value = member(row, key); !value.is_null()) return value;
  if (row.contains(key)) fail("\"{}\" is empty", key);
  Keys keys;
  for (const auto& entry : row.items()) keys.push_back(entry.key());
  fail("\"{}\" is missing: it has {}", key, choices_for(key, keys));
}

const std::string& text_of(const Json& row, const std::string& key) {
  const Json& value = field_of(row, key);
  if (!value.is_string()) fail("\"{}\" must be a text, but is of type {}", key, value.type_name());
  return value.get_ref<const std::string&>();
}

}  // namespace onnxgrad::data
