// Builds and edits the structs of proto.hpp, keeping their decoded members and raw fields in sync.
// A "declaration" here is a ValueInfoProto: an input, output or value_info entry of a graph.
#pragma once

#include <functional>

#include "onnx/io/proto.hpp"
#include "onnxgrad/symbol.hpp"

namespace onnxgrad::onnx {

/// The standard domain's version where none is named.
constexpr int64_t kDefaultOpset = 19;

/// Copies `value`.
std::shared_ptr<TensorProto> make_tensor(const std::string& name, const Tensor& value);
/// The same without a copy.
std::shared_ptr<TensorProto> share_tensor(const std::string& name, const Tensor& value);
Attribute make_attribute(const std::string& name, const AttributeValue& value);
/// Outside the standard domain, `op` is "domain.Name".
NodeProto make_node(std::string_view op, std::vector<std::string> inputs,
                    std::vector<std::string> outputs, const NodeAttributes& attributes = {});
ModelProto make_model(GraphProto graph, const Opsets& opsets);

/// Also raises the model's ir_version as far as these opsets need.
void set_opsets(ModelProto& model, const Opsets& opsets);
/// The value for `key` in metadata_props, or "". `number` is that field's number in this message.
std::string_view metadata_of(const RawFields& fields, uint32_t number, std::string_view key);
std::string metadata_of(const ModelProto& model, std::string_view key);
/// An empty value removes the entry.
void set_metadata(ModelProto& model, const std::string& key, const std::string& value);
/// Replaces all fields of that number by these texts, or by one.
void set_texts(RawFields& fields, uint32_t number, const std::vector<std::string>& texts);
void set_text(RawFields& fields, uint32_t number, const std::string& text);
/// Renames the graph's declarations of inputs, outputs and intermediate values. An empty new name
/// removes the declaration.
void rename_declarations(GraphProto& graph,
                         const std::function<std::string(const std::string&)>& renamed);
/// For each (original, copy) pair, duplicates the original's value_info under the copy's name.
void copy_declarations(GraphProto& graph, const std::multimap<std::string, std::string>& copies);

/// Inserts `info` as the graph's first output.
void prepend_output(GraphProto& graph, const ValueInfo& info);
/// Re-encodes each input and output for which `change` returns true. It must then have a shape.
void redeclare(GraphProto& graph, const std::function<bool(ValueInfo&)>& change);

/// The node's attributes, except the hardware hints that start with "__". Fails on a subgraph.
NodeAttributes attributes_of(const NodeProto& node);

}  // namespace onnxgrad::onnx
