// Following the batch axis through a graph.
#include "onnx/lower/rebatching.hpp"

#include "core/fail.hpp"

namespace onnxgrad::onnx {

Tensor Rebatching::as_declared(const ValueInfo& info, const Tensor& sample) {
  const int64_t* size =
      info.shape && !info.shape->empty() ? std::get_if<int64_t>(info.shape->data()) : nullptr;
  if (size == nullptr || *size == sample.shape()[0]) return sample;
  if (sample.shape()[0] == 0 || *size == 0 ||
      (is_needed() && (declared_ != *size || given_ != sample.shape()[0]))) {
    fail("input \"{}\" must be {}, but has the shape {}", info.name, to_string(info),
         sample.shape());
  }
  declared_ = *size;
  given_ = sample.shape()[0];
  Shape shape = sample.shape();
  Strides strides = sample.strides();
  shape[0] = declared_;
  if (declared_ > given_) strides[0] = 0;
  return sample.view(shape, strides);
}

std::optional<int> Rebatching::batch_axis(const std::string& name, ir::Value value) const {
  const auto found = shapes_.find(name);
  if (!value || found == shapes_.end() || std::ssize(found->second) != value.rank()) return {};
  std::optional<int> axis;
  for (int i = 0; i < value.rank(); ++i) {
    const int64_t before = found->second[i];
    if (before == value.size(i)) continue;
    if (axis || before * given_ != value.size(i) * declared_) return {};
    axis = i;
  }
  return axis;
}

std::optional<Shape> Rebatching::reshaped(const NodeProto& node, ir::Value input) const {
  const std::optional<int> axis = batch_axis(node.inputs[0], input);
  const auto found = shapes_.find(node.outputs[0]);
  if (!axis || found == shapes_.end()) return {};
  // The batch must stay the outermost part of its axis. So find the output axis whose leading axes
  // hold as many elements as those before the input's batch axis.
  const int64_t ahead = element_count(std::span(input.shape()).first(*axis));
  Shape shape = found->second;
  int64_t passed = 1;
  for (int64_t& size : shape) {
    if (passed == ahead && size % declared_ == 0) {
      size = size / declared_ * given_;
      return shape;
    }
    passed *= size;
  }
  fail("no axis of {} is left for the samples", shape);
}

bool Rebatching::mixes_samples(const NodeProto& node, ir::Value input) const {
  // These operators can mix samples without that showing in the shapes, so check their axis.
  const bool softens = node.is("Softmax") || node.is("LogSoftmax") || node.is("Hardmax");
  // Before opset 13, a softmax is over all axes from `axis` on, which is 1 by default.
  const bool is_old_softmax = softens && node.opset < 13;
  const bool spans = is_old_softmax || node.is("LayerNormalization") || node.is("RMSNormalization");
  const bool joins = node.is("Concat") || node.is("Split");
  const std::optional<int> samples = batch_axis(node.inputs[0], input);
  if (!samples) return false;
  if (node.is("BatchNormalization") || node.is("InstanceNormalization")) return *samples != 0;
  if (!softens && !spans && !joins) return false;
  const Attribute* attribute = node.find("axis");
  const bool given = attribute != nullptr && !attribute->integers.empty();
  const int64_t fallback = joins ? 0 : is_old_softmax ? 1 : -1;
  const int axis = normalize_axis(given ? attribute->integers[0] : fallback, input.rank());
  return spans ? axis <= *samples : axis == *samples;
}

ir::Values Rebatching::checked(const NodeProto& node, const ir::Values& inputs,
                               const std::function<ir::Values()>& lower) const {
  bool batched = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    batched = batched || batch_axis(node.inputs[i], inputs[i]);
  }
  if (!batched || node.is("Shape") || node.is("Size")) return lower();
  const std::string cause =
      fmt::format("it fixes the batch size at {}, but {} samples were given", declared_, given_);
  return within(cause, [&] {
    ir::Values results = lower();
    if (mixes_samples(node, inputs[0]) || !batch_axis(node.outputs[0], results[0])) {
      fail("it would not keep them apart");
    }
    return results;
  });
}

}  // namespace onnxgrad::onnx
