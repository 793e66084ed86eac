// Running a file whose batch size is fixed on batches of another size.
#pragma once

#include <unordered_map>

#include "graph/graph.hpp"
#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// The file is first lowered at its own size. Comparing each value's shape with what it was then
/// shows where its samples lie, and which node would mix or lose them.
class Rebatching {
 public:
  /// A stand-in for `sample` that has the declared batch size.
  Tensor as_declared(const ValueInfo& info, const Tensor& sample);
  bool is_needed() const { return given_ != declared_; }
  void record(std::string_view name, const Shape& shape) { shapes_[std::string(name)] = shape; }

  /// The axis of `value` that holds the samples, if any.
  std::optional<int> batch_axis(const std::string& name, ir::Value value) const;
  /// The shape that a node which reshapes `input` must give, to keep its samples whole.
  std::optional<Shape> reshaped(const NodeProto& node, ir::Value input) const;
  /// Lowers a node, and refuses it unless it keeps the samples apart.
  ir::Values checked(const NodeProto& node, const ir::Values& inputs,
                     const std::function<ir::Values()>& lower) const;

 private:
  bool mixes_samples(const NodeProto& node, ir::Value input) const;

  int64_t declared_ = 0, given_ = 0;
  std::unordered_map<std::string, Shape> shapes_;
};

}  // namespace onnxgrad::onnx
