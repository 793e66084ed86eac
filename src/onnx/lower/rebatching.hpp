// Runs a model that was exported with a fixed batch size on batches of another size.
#pragma once

#include <unordered_map>

#include "graph/graph.hpp"
#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// The model is first lowered at its declared batch size, and every shape is recorded. Comparing
/// those with the shapes at the new size reveals each value's batch axis, and any node that would
/// mix or lose samples.
class Rebatching {
 public:
  /// A stand-in for `sample` that has the declared batch size.
  Tensor as_declared(const ValueInfo& info, const Tensor& sample);
  bool is_needed() const { return given_ != declared_; }
  void record(std::string_view name, const Shape& shape) { shapes_[std::string(name)] = shape; }

  /// The axis of `value` that holds the samples, if any.
  std::optional<int> batch_axis(const std::string& name, ir::Value value) const;
  /// The target shape for a node that reshapes `input`: the recorded one, with its batch axis
  /// rescaled. Returns nullopt if `input` has no batch axis.
  std::optional<Shape> reshaped(const NodeProto& node, ir::Value input) const;
  /// Lowers a node, and fails unless the samples stay independent.
  ir::Values checked(const NodeProto& node, const ir::Values& inputs,
                     const std::function<ir::Values()>& lower) const;

 private:
  bool mixes_samples(const NodeProto& node, ir::Value input) const;

  int64_t declared_ = 0, given_ = 0;
  std::unordered_map<std::string, Shape> shapes_;
};

}  // namespace onnxgrad::onnx
