// nlohmann's parser does not recurse, but copying and printing its values do. Hence the limit.
#include "data/text/json.hpp"

#include "core/fail.hpp"
#include "core/platform/files.hpp"
#include "data/tables/csv.hpp"

namespace onnxgrad::data {
namespace {

constexpr int kDeepestJson = 64;

void check_json_depth(std::string_view text) {
  int depth = 0;
  bool is_quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '\\') ++at;
    if (letter == '"') is_quoted = !is_quoted;
    if (is_quoted) continue;
    if (letter == ']' || letter == '}') --depth;
    if ((letter == '[' || letter == '{') && ++depth > kDeepestJson)
      fail("its JSON nests more than {} deep", kDeepestJson);
  }
}

}  // namespace

Json parse_json(std::string_view text) try {
  check_json_depth(text);
  return Json::parse(text);
} catch (const Json::exception& error) {
  // Such as "[json.exception.parse_error.101] parse error at line 1, column 9: syntax error ...".
  std::string_view cause = error.what();
  cause.remove_prefix(cause.find(' ') + 1);
  if (cause.starts_with("parse error at ")) cause.remove_prefix(15);
  if (cause.starts_with("line 1, ")) cause.remove_prefix(8);
  fail("it is not valid JSON: {}", cause.substr(0, cause.find("; last read")));
}

Json read_settings(const std::filesystem::path& path) {
  if (std::error_code ignored; !exists(path, ignored)) return Json::object();
  return within(path.string(), [&] {
    std::string storage;
    Json settings = parse_json(decoded_text(InputFile(path).read_all(), storage));
    if (!settings.is_structured()) fail("it holds no JSON object");
    return settings;
  });
}

const Json& member(const Json& object, const std::string& key) {
  static const Json absent;
  const auto found = object.find(key);
  return found != object.end() ? *found : absent;
}

std::optional<int64_t> count_in(const Json& value) {
  if (!value.is_number_integer() || value.get<int64_t>() < 0) return std::nullopt;
  return value.get<int64_t>();
}

}  // namespace onnxgrad::data
