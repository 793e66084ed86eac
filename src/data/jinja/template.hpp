// Chat templates: the part of Jinja that they use, rendered as transformers' sandbox does.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace onnxgrad::data {
namespace jinja {
struct Syntax;
}

/// A parsed template. It is cheap to copy, and any number of threads may render it at once.
/// Errors name the template's line.
class JinjaTemplate {
 public:
  explicit JinjaTemplate(std::string_view source);
  /// `variables` is an object, with such keys as messages, add_generation_prompt and bos_token.
  std::string render(const nlohmann::ordered_json& variables) const;

 private:
  std::shared_ptr<const jinja::Syntax> syntax_;
};

}  // namespace onnxgrad::data
