// Builder collects ONNX nodes and tensors. `build` serializes them, and loads the bytes like any
// model file.
#include "onnxgrad/builder.hpp"

#include "core/fail.hpp"
#include "onnx/io/node_writer.hpp"
#include "onnx/io/proto_builders.hpp"

namespace onnxgrad {

struct Builder::State : onnx::NodeWriter {
  void declare(const std::string& name, DType dtype) {
    if (name.empty()) fail("a tensor needs a name");
    if (dtype == DType::Undefined) fail("\"{}\" needs an element type", name);
    if (!types.emplace(name, dtype).second) fail("there is already a tensor \"{}\"", name);
  }

  onnx::GraphProto graph;
};

Builder::Builder(const std::map<std::string, int64_t>& opsets) : state_(std::make_shared<State>()) {
  for (const auto& [domain, number] : opsets) {
    if (number < 1)
      fail("the version of the domain \"{}\" must be at least 1, but is {}", domain, number);
    state_->opsets[domain == "ai.onnx" ? "" : domain] = number;
  }
  state_->opsets.emplace("", onnx::kDefaultOpset);
}

Symbol Builder::input(const std::string& name, DType dtype, const std::vector<Dimension>& shape) {
  state_->declare(name, dtype);
  state_->graph.inputs.push_back({name, dtype, shape});
  return {state_, name};
}

Symbol Builder::initializer(const std::string& name, const Tensor& value) {
  state_->declare(name, value.dtype());
  state_->graph.initializers.push_back(onnx::make_tensor(name, value));
  return {state_, name};
}

void Builder::output(const std::string& name, const Symbol& value,
                     const std::vector<Dimension>& shape) {
  if (&value.scope() != state_.get()) fail("the output \"{}\" is a tensor of another graph", name);
  state_->declare(name, value.dtype());
  state_->add(onnx::make_node("Identity", {value.name()}, {name}));
  state_->graph.outputs.push_back({name, value.dtype(), shape});
}

Model Builder::build(const LoadOptions& options) const {
  onnx::GraphProto graph = state_->graph;
  graph.nodes = state_->nodes;
  onnx::Opsets opsets = state_->opsets;
  for (const onnx::NodeProto& node : graph.nodes) opsets.emplace(node.domain, 1);
  return load_bytes(onnx::serialize_model(onnx::make_model(std::move(graph), opsets)), options);
}

}  // namespace onnxgrad
