// A file of texts as rows of named values, whether it is JSON Lines, a JSON list, CSV or plain
// text.
#pragma once

#include <functional>

#include "data/text/json.hpp"
#include "onnxgrad/data.hpp"

namespace onnxgrad::data {

class TextRows {
 public:
  /// A plain file is one row with the key "text", or else one for each line. For Paths, the one
  /// "text" of a row is the path of an image.
  enum class Of : uint8_t { Documents, Lines, Paths };
  TextRows(const Dataset& dataset, Of kind);
  explicit TextRows(const std::vector<std::string>& texts);

  int64_t size() const { return std::ssize(rows_); }
  /// Whether it is a plain file that was read as one row.
  bool is_document() const { return is_document_; }
  /// The keys that hold the texts, in their order: "messages", "prompt" and "completion", and so
  /// on.
  const std::vector<std::string>& text_keys() const { return text_keys_; }
  /// Those of the labels. There may be none.
  const std::vector<std::string>& label_keys() const { return label_keys_; }

  /// Calls `visit(index, row)` for each row, on all threads. The error of the first bad row is
  /// raised, with its line.
  void each(const std::function<void(int64_t, const Json&)>& visit) const;
  /// Such as "line 7".
  std::string place(int64_t index) const;

 private:
  struct Row {
    int64_t line;
    std::string_view source;  // Of JSON Lines, which is parsed each time that it is visited.
    Json value{};             // Otherwise.
  };

  void read_lines(std::string_view text, bool are_json);
  void read_csv(std::string_view text, const Dataset& dataset, char separator, Of kind);
  void find_keys(const Dataset& dataset);
  void find_path_key(const Dataset& dataset);
  void visit_row(int64_t index, const std::function<void(int64_t, const Json&)>& visit) const;

  std::shared_ptr<const std::string> text_;
  std::vector<Row> rows_;
  const char* unit_ = "line";
  bool is_document_ = false;
  std::vector<std::string> text_keys_, label_keys_;
  std::vector<std::string> absent_keys_;  // They would count, had the first row had them.
};

/// The value under `key`. It is an error if that is missing or null.
const Json& field_of(const Json& row, const std::string& key);
/// Likewise, and it must be a text.
const std::string& text_of(const Json& row, const std::string& key);

}  // namespace onnxgrad::data
