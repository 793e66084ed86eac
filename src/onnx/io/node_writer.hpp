// A Symbol::Scope that records calls as ONNX nodes, to be written to a file. It infers element
// types but not shapes, so `shape` always fails.
#pragma once

#include <unordered_map>

#include "onnx/lower/scope.hpp"

namespace onnxgrad::onnx {

class NodeWriter : public Symbol::Scope {
 public:
  void add(NodeProto node) override;
  DType dtype(const std::string& name) const override;
  Shape shape(const std::string& name) override;
  std::string new_name(std::string_view op) override;

  /// Undefined if it is not known.
  DType type_of(const std::vector<std::string>& names, size_t index) const;

  std::vector<NodeProto> nodes;
  std::unordered_map<std::string, DType> types;
  Opsets opsets;
  /// Set when `shape` fails, so that a caller can tell this from other errors.
  bool was_asked_for_shape = false;

 private:
  DType result_type(const NodeProto& node, size_t index) const;

  int64_t names_made_ = 0;
};

/// The type that a Cast, or one of PopART's casts, converts to. Undefined if it names none.
DType cast_target(const NodeProto& node);

}  // namespace onnxgrad::onnx
