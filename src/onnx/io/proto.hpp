// An ONNX model in memory, mirroring onnx.proto. Only the fields that onnxgrad needs are decoded.
// All others stay as raw bytes in each struct's `rest`, so that writing the model loses nothing.
#pragma once

#include <filesystem>
#include <optional>

#include "onnxgrad/tensor.hpp"
#include "onnxgrad/value_info.hpp"

namespace onnxgrad::onnx {

/// Encoded fields, each with its number.
using RawFields = std::vector<std::pair<uint32_t, std::string>>;

inline size_t file_bytes(DType dtype, int64_t count) { return (count * bits_of(dtype) + 7) / 8; }

/// Names an unsupported ONNX element type, for error messages.
std::string type_named(int64_t number);

struct TensorProto {
  std::string name;
  DType dtype = DType::Undefined;  // In the file. A weight may be held in a wider type.
  Tensor tensor;                   // Undefined if the type is not supported.
  int64_t type_number = 0;
  /// The field number that the writer puts the element bytes in, or 0 if they are in `rest`.
  uint32_t data_field = 0;
  bool external = false;
  RawFields rest;
  /// If set, the logical shape of an int4 tensor that `pack_int4` has packed into bytes.
  std::optional<Shape> packed_shape{};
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
  GraphProto body;  // Only `nodes` is set.
  Opsets opsets;
};

struct ModelProto {
  GraphProto graph;
  Opsets opsets;
  RawFields rest;                          // All but the graph.
  std::vector<FunctionProto> functions{};  // They are in `rest` too.
  /// The files that it was read from: the model file, and then its external data files.
  std::vector<std::filesystem::path> files{};
  std::string data_name{};  // Of its external data, if that is one file beside it.
};

/// Fails on external data, which can only be located relative to a model's path.
ModelProto parse_model(std::string_view bytes);
/// Large tensors are read until they fill `allowance` bytes, which this counts down. The rest stay
/// in their file, and are read on demand.
ModelProto read_model(const std::filesystem::path& path, int64_t& allowance);

std::string serialize_model(const ModelProto& model);
/// Tensors that came as external data, or all large ones if the file would exceed 2 GB, go to a
/// second file. That is `path` plus ".data", or a numbered variant if another model uses that name.
/// The write is atomic: at every moment, `path` is a complete model, either the old or the new.
/// With a `data_name`, the second file has that name, and links are replaced and not followed.
void write_model(const ModelProto& model, const std::filesystem::path& path,
                 const std::string& data_name = "");
/// Fails if `path` is one of the model's files. `what` names the output in the error message, as in
/// "the checkpoint".
void refuse_overwriting_model(const ModelProto& model, const std::filesystem::path& path,
                              const char* what);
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
