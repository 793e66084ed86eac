// Reading and rewriting each exporter's form.
#include "onnx/edit/file_classes.hpp"

#include <charconv>
#include <numeric>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "onnx/io/fields.hpp"
#include "onnx/io/message.hpp"
#include "onnx/io/proto_builders.hpp"

namespace onnxgrad::onnx {
namespace {

using ClassNames = std::vector<std::string>;

/// Parses the values of a Python dict literal, such as {0: 'cat', 1: "man's hat"}, or of a JSON
/// object.
ClassNames parse_names(std::string_view text) {
  ClassNames names;
  if (!text.starts_with('{')) return names;
  for (size_t at = 0; (at = text.find(':', at)) != std::string_view::npos;) {
    at = text.find_first_not_of(' ', at + 1);
    if (at == std::string_view::npos || (text[at] != '\'' && text[at] != '"')) return {};
    std::string& name = names.emplace_back();
    for (const char quote = text[at++]; at < text.size() && text[at] != quote; ++at) {
      if (text[at] == '\\' && at + 1 < text.size()) ++at;
      name += text[at];
    }
  }
  return names;
}

std::string format_names(const ClassNames& names) {
  std::string text;
  for (size_t i = 0; i < names.size(); ++i) {
    text += fmt::format("{}{}: '", i == 0 ? "" : ", ", i);
    for (const char letter : printable(names[i]))
      text.append(letter == '\'' || letter == '\\' ? "\\" : "").push_back(letter);
    text += '\'';
  }
  return "{" + text + "}";
}

/// Empty unless all are whole numbers.
std::vector<int64_t> as_integers(const ClassNames& names) {
  std::vector<int64_t> numbers;
  for (const std::string& name : names) {
    const char* const end = name.data() + name.size();
    const auto [stop, error] = std::from_chars(name.data(), end, numbers.emplace_back());
    if (error != std::errc() || stop != end) return {};
  }
  return numbers;
}

ClassNames as_names(const std::vector<int64_t>& numbers) {
  ClassNames names;
  for (const int64_t number : numbers) names.push_back(std::to_string(number));
  return names;
}

bool lists_classes(const Attribute& attribute) {
  return attribute.name.starts_with("classlabels_");
}

/// The tensor in which skl2onnx's MLP looks up the label of its largest output.
template <class Graph>
auto class_tensor(Graph& graph) {
  const bool looks_up = std::ranges::any_of(graph.nodes, [](const NodeProto& node) {
    return node.op_type == "ArrayFeatureExtractor" && !node.inputs.empty() &&
           node.inputs[0] == "classes";
  });
  const auto found = std::ranges::find(graph.initializers, "classes", &TensorProto::name);
  return looks_up && found != graph.initializers.end() ? &*found : nullptr;
}

ClassNames names_in_tensor(const TensorProto& tensor) {
  if (is_integer(tensor.dtype)) return as_names(tensor.tensor.to_vector<int64_t>());
  ClassNames names;
  for (const auto& [number, bytes] : tensor.rest) {
    if (number == field::Tensor::Strings) names.push_back(find_field(bytes, number).value().text());
  }
  return names;
}

ClassNames listed_classes(const ModelProto& model) try {
  for (const NodeProto& node : model.graph.nodes) {
    for (const Attribute& each : node.attributes) {
      if (lists_classes(each)) return each.texts.empty() ? as_names(each.integers) : each.texts;
    }
  }
  const auto* tensor = class_tensor(model.graph);
  return tensor != nullptr ? names_in_tensor(**tensor) : parse_names(metadata_of(model, "names"));
} catch (const protozero::exception&) {
  return {};
}

}  // namespace

ClassNames file_classes(const ModelProto& model) {
  ClassNames names = listed_classes(model);
  bool are_positions = true;
  for (size_t i = 0; i < names.size(); ++i)
    are_positions = are_positions && names[i] == std::to_string(i);
  return are_positions || !std::ranges::all_of(names, is_utf8) ? ClassNames() : names;
}

void forget_file_classes(ModelProto& model, int64_t count) {
  if (listed_classes(model).empty()) return;
  std::vector<int64_t> positions(count);
  std::iota(positions.begin(), positions.end(), 0);
  update_file_classes(model, as_names(positions));
}

void update_file_classes(ModelProto& model, const ClassNames& classes) {
  const ClassNames old = listed_classes(model);
  if (old.empty() || old == classes) return;
  if (!parse_names(metadata_of(model, "names")).empty())
    set_metadata(model, "names", format_names(classes));
  if (old.size() != classes.size()) return;
  const std::vector<int64_t> numbers = as_integers(classes);
  for (NodeProto& node : model.graph.nodes) {
    for (Attribute& each : node.attributes) {
      if (lists_classes(each) && !each.texts.empty()) each = make_attribute(each.name, classes);
      if (lists_classes(each) && !each.integers.empty() && !numbers.empty())
        each = make_attribute(each.name, numbers);
    }
  }
  std::shared_ptr<TensorProto>* const tensor = class_tensor(model.graph);
  if (tensor == nullptr) return;
  if (!is_integer((*tensor)->dtype)) {
    *tensor = std::make_shared<TensorProto>(**tensor);
    set_texts((*tensor)->rest, field::Tensor::Strings, classes);
  } else if (std::ssize(numbers) == (*tensor)->tensor.size()) {
    *tensor = make_tensor("classes",
                          Tensor::from({std::ssize(numbers)}, numbers).astype((*tensor)->dtype));
  }
}

}  // namespace onnxgrad::onnx
