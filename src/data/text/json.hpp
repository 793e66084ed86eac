// JSON from users' files: the rows of a data set, and the settings beside a model.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>

namespace onnxgrad::data {

/// It keeps the order of keys, which shows in rendered chats and in rewritten settings.
using Json = nlohmann::ordered_json;

/// Raises an Error for bad syntax, and for more than 64 levels.
Json parse_json(std::string_view text);
/// A file that holds an object or a list. A missing one counts as an empty object.
Json read_settings(const std::filesystem::path& path);

/// The value under `key`, or null if there is none or `object` is no object.
const Json& member(const Json& object, const std::string& key);
/// A whole number that is not negative.
std::optional<int64_t> count_in(const Json& value);

}  // namespace onnxgrad::data
