// Implements register_op. A custom operator is either a definition in other ONNX operators, which
// is lowered inline, or a user kernel, which becomes a host call with an optional gradient rule.
#include "onnx/io/proto_builders.hpp"
#include "onnx/lower/node.hpp"
#include "onnx/lower/scope.hpp"

namespace onnxgrad {
namespace {

using onnx::Node;

/// Lowers each node as it is added, so its symbols have shapes.
class EagerScope : public Symbol::Scope {
 public:
  EagerScope(onnx::Lowering& lowering, std::string prefix)
      : lowering_(lowering), prefix_(std::move(prefix)) {}

  void add(onnx::NodeProto node) override {
    const ir::Values results = lowering_.lower_inner(node, values_named(node.inputs));
    for (size_t i = 0; i < node.outputs.size(); ++i) values_[node.outputs[i]] = results[i];
  }
  DType dtype(const std::string& name) const override { return values_.at(name).dtype(); }
  Shape shape(const std::string& name) override { return values_.at(name).shape(); }
  std::string new_name(std::string_view op) override {
    return fmt::format("{}/{}_{}", prefix_, op, names_made_++);
  }

  Symbols symbols_for(const ir::Values& values) {
    std::vector<std::string> names;
    for (const ir::Value value : values)
      values_[names.emplace_back(value ? new_name("input") : "")] = value;
    return symbols(names);
  }
  ir::Values values_named(const std::vector<std::string>& names) const {
    ir::Values values;
    for (const std::string& name : names)
      values.push_back(name.empty() ? ir::Value() : values_.at(name));
    return values;
  }

 private:
  onnx::Lowering& lowering_;
  std::string prefix_;
  std::map<std::string, ir::Value> values_;
  int64_t names_made_ = 0;
};

/// Whatever a user's code throws becomes an Error, which then gains the node's name.
template <class Work>
decltype(auto) as_user_code(const Work& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    fail("{}", error.what());
  }
}

ir::Values evaluate(onnx::Lowering& lowering, const std::string& prefix,
                    const std::function<Symbols(EagerScope&)>& work) {
  const auto scope = std::make_shared<EagerScope>(lowering, prefix);
  const std::unique_ptr<EagerScope, void (*)(EagerScope*)> closer(
      scope.get(), [](EagerScope* own) { own->is_closed = true; });
  return as_user_code([&] { return scope->values_named(scope->names_of(work(*scope))); });
}

/// Checks the inputs' types, and returns all attributes.
NodeAttributes accept(Node& node, const OperatorOptions& options) {
  for (size_t i = 0; i < node.inputs().size() && !options.dtypes.empty(); ++i) {
    if (node.optional(i) && !contains(options.dtypes, node.input(i).dtype())) {
      fail("input {} is {}, but it takes only {}", i, node.input(i).dtype(),
           fmt::format("{}", fmt::join(options.dtypes, ", ")));
    }
  }
  for (const onnx::Attribute& attribute : node.proto().attributes) node.attribute(attribute.name);
  return onnx::attributes_of(node.proto());
}

ir::HostGradient gradient_rule(Node& node, const CustomKernel& kernel,
                               const NodeAttributes& attributes) {
  if (!kernel.gradient) return nullptr;
  // The lowering lives until the graph has been differentiated.
  return [&lowering = node.lowering(), prefix = node.proto().outputs[0], rule = kernel.gradient,
          attributes](const ir::Values& inputs, const ir::Values& outputs,
                      const ir::Values& arriving) {
    ir::Values gradients = evaluate(lowering, prefix + "/gradient", [&](EagerScope& scope) {
      return rule(scope.symbols_for(inputs), scope.symbols_for(outputs),
                  scope.symbols_for(arriving), attributes);
    });
    if (gradients.size() != inputs.size())
      fail("it has {} inputs, but gave {} gradients", inputs.size(), gradients.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (gradients[i] && gradients[i].shape() != inputs[i].shape()) {
        fail("input {} has the shape {}, but its gradient has {}", i, inputs[i].shape(),
             gradients[i].shape());
      }
    }
    return gradients;
  };
}

ir::Values lower_kernel(Node& node, const CustomKernel& kernel, const NodeAttributes& attributes) {
  const ir::Values inputs = node.all_inputs();
  std::vector<TensorType> given;
  for (const ir::Value input : inputs) given.push_back({input.dtype(), input.shape()});
  std::vector<ir::Type> types;
  for (const TensorType& type :
       as_user_code([&] { return kernel.output_types(given, attributes); })) {
    if (type.dtype == DType::Undefined) fail("output {} has no type", types.size());
    types.push_back({type.dtype, type.shape});
  }
  if (types.empty()) fail("its kernel has no outputs");
  const auto run = [run = kernel.run, attributes, label = node.proto().label()](
                       std::span<const Tensor> operands, std::span<const Tensor> results) {
    within(label, [&] {
      as_user_code([&] {
        run({operands.begin(), operands.end()}, {results.begin(), results.end()}, attributes);
      });
    });
  };
  const ir::Value first = node.graph().add(
      ir::Op::HostCall, inputs, types,
      std::make_shared<const ir::Host>(ir::Host{run, gradient_rule(node, kernel, attributes)}));
  ir::Values outputs;
  for (int i = 0; i < std::ssize(types); ++i) outputs.push_back(first.sibling(i));
  return outputs;
}

void add(const std::string& domain, const std::string& name, const OperatorOptions& options,
         onnx::Operator entry) {
  if (name.empty() || name.find('.') != std::string::npos)
    fail("\"{}\" cannot be the name of an operator", name);
  if (options.version < 1)
    fail("the version of {} must be at least 1, but is {}", name, options.version);
  entry.takes_compact = true;
  entry.is_built_in = false;
  onnx::registry().add_custom(domain.empty() || domain == "ai.onnx" ? name : domain + "." + name,
                              options.version, std::move(entry));
}

}  // namespace

void register_op(const std::string& domain, const std::string& name, Definition definition,
                 const OperatorOptions& options) {
  if (!definition) fail("the definition of {} is empty", name);
  const auto lower = [definition, options](Node& node) {
    const NodeAttributes attributes = accept(node, options);
    return evaluate(node.lowering(), node.proto().outputs[0], [&](EagerScope& scope) {
      return definition(scope.symbols_for(node.inputs()), attributes);
    });
  };
  add(domain, name, options, {"d", lower, std::move(definition)});
}

void register_op(const std::string& domain, const std::string& name, CustomKernel kernel,
                 const OperatorOptions& options) {
  if (!kernel.output_types || !kernel.run)
    fail("the kernel of {} needs output_types and run", name);
  const auto lower = [own = std::move(kernel), options](Node& node) {
    return lower_kernel(node, own, accept(node, options));
  };
  add(domain, name, options, {"d", lower});
}

}  // namespace onnxgrad
