// An ONNX file in memory. Only the fields that matter here are decoded, and all others are kept as
// they came, so that writing loses nothing.
#pragma once

#include <filesystem>
#include <optional>

#include "onnxgrad/tensor.hpp"
#include "onnxgrad/value_info.hpp"

namespace onnxgrad::onnx {

/// Encoded fields, each with its number.
using RawFields = std::vector<std::pair<uint32_t, std::string>>;

inline size_t file_bytes(DType dtype, int64_t count) { return (count * bits_of(dtype) + 7) / 8; }

/// For messages about a type that is not supported.
std::string type_named(int64_t number);

struct TensorProto {
  std::string name;
  DType dtype = DType::Undefined;  // In the file. A weight may be held in a wider type.
  Tensor tensor;                   // Undefined if the type is not supported.
  int64_t type_number = 0;
  uint32_t data_field = 0;  // Where the elements go as plain bytes, or 0 if they are in `rest`.
  bool external = false;
  RawFields rest;
  std::optional<Shape> packed_shape{};  // If so, `tensor` is as `pack_int4` leaves it.
};

struct GraphProto;

struct Attribute {
  std::string name;
  std::vector<float> floats;  // A single value counts as a list of one.
  std::vector<int64_t> integers;
  std::vector<std::string> texts;
  std::shared_ptr<TensorProto> tensor;
  std::shared_ptr<GraphProto> graph;
  RawFields rest;                          // All but the tensor and the graph.
  std::shared_ptr<TensorProto> trained{};  // Takes the place of `floats`, if those are a weight.
  std::string reference{};  // In a function: the caller's attribute that it stands for.
};

struct NodeProto {
  std::string name, op_type, domain, overload;
  std::vector<std::string> inputs, outputs;  // An empty name is an absent one.
  std::vector<Attribute> attributes;
  RawFields rest;     // All but the inputs, outputs and attributes.
  int64_t opset = 0;  // The version of its domain that the file imports, if any.

  const Attribute* find(std::string_view attribute) const;
  bool is_standard() const { return domain.empty() || domain == "ai.onnx"; }
  /// Outside the standard domain, "domain.Name".
  std::string full_type() const { return is_standard() ? op_type : domain + "." + op_type; }
  bool is(std::string_view type) const { return op_type == type && is_standard(); }
  /// For messages, such as `node "/fc/Gemm" (Gemm)`.
  std::string label() const;
};

struct GraphProto {
  std::vector<NodeProto> nodes;
  std::vector<std::shared_ptr<TensorProto>> initializers;
  std::vector<ValueInfo> inputs, outputs;
  RawFields rest;  // All but the nodes and initializers.
};

/// The standard domain is "".
using Opsets = std::map<std::string, int64_t, std::less<>>;

struct FunctionProto {
  std::string name, domain, overload;
  std::vector<std::string> inputs, outputs;
  std::vector<Attribute> defaults;
  GraphProto body;  // Its nodes alone.
  Opsets opsets;
};

struct ModelProto {
  GraphProto graph;
  Opsets opsets;
  RawFields rest;                          // All but the graph.
  std::vector<FunctionProto> functions{};  // They are in `rest` too.
  /// What it was read from: the file itself, and then those of its external data.
  std::vector<std::filesystem::path> files{};
};

/// Refuses external data, which is looked for beside a file.
ModelProto parse_model(std::string_view bytes);
ModelProto read_model(const std::filesystem::path& path);

std::string serialize_model(const ModelProto& model);
/// Tensors that came as external data, or all large ones if the file would pass 2 GB, go to a
/// second file, whose name is that of the first with ".data" added, or a free one like it if that
/// belongs to another model. At every moment, `path` is a whole model: the old one or the new.
void write_model(const ModelProto& model, const std::filesystem::path& path);
/// Refuses a path that leads to one of the model's files. `what` is as in "the checkpoint".
void keep_off_files(const ModelProto& model, const std::filesystem::path& path, const char* what);
/// Refuses a path that `write_model` must not, or cannot, write.
void check_model_path(const ModelProto& model, const std::filesystem::path& path);

/// Calls `visit` for each node, and for those of subgraphs before their owner.
template <class Graph, class Visit>
void each_node(Graph& graph, const Visit& visit) {
  for (auto& node : graph.nodes) {
    for (const Attribute& attribute : node.attributes) {
      if (attribute.graph) each_node(static_cast<Graph&>(*attribute.graph), visit);
    }
    visit(node);
  }
}

}  // namespace onnxgrad::onnx
