// Implements Symbol and `call`, the public API for writing operator definitions. Each call becomes
// an ONNX node in the symbols' scope.
#include <algorithm>

#include "core/fail.hpp"
#include "onnx/io/proto_builders.hpp"
#include "onnx/lower/scope.hpp"

namespace onnxgrad {

Symbols Symbol::Scope::symbols(const std::vector<std::string>& names) {
  Symbols all;
  for (const std::string& name : names)
    all.push_back(name.empty() ? Symbol() : Symbol(shared_from_this(), name));
  return all;
}

std::vector<std::string> Symbol::Scope::names_of(const Symbols& results) const {
  std::vector<std::string> names;
  for (const Symbol& symbol : results) {
    if (symbol && &symbol.scope() != this)
      fail("\"{}\" is a tensor of another graph", symbol.name());
    names.push_back(symbol.name());
  }
  return names;
}

Symbol::Scope& Symbol::scope() const {
  if (!scope_) fail("the tensor is absent");
  if (scope_->is_closed) fail("\"{}\" was kept from a call that has ended", name_);
  return *scope_;
}

DType Symbol::dtype() const { return scope().dtype(name_); }
Shape Symbol::shape() const { return scope().shape(name_); }

Symbol Symbol::constant(const Tensor& value) const {
  const std::string name = scope().new_name("Constant");
  scope().add(onnx::make_node("Constant", {}, {name}, {{"value", value}}));
  return {scope_, name};
}

Symbol Symbol::constant(double number) const {
  const Tensor value = Tensor::scalar(dtype(), number);
  if (!is_float(dtype()) && value.item() != number)
    fail("the number {} does not fit {}", number, dtype());
  return constant(value);
}

Symbols call_many(std::string_view op, const Symbols& inputs, size_t outputs,
                  const NodeAttributes& attributes) {
  const auto first =
      std::ranges::find_if(inputs, [](const Symbol& input) { return static_cast<bool>(input); });
  if (first == inputs.end()) fail("{} needs an input that is a tensor of a graph", op);
  if (outputs < 1 || outputs > 1 << 16) fail("{} cannot have {} outputs", op, outputs);
  Symbol::Scope& scope = first->scope();
  std::vector<std::string> names;
  while (names.size() < outputs) names.push_back(scope.new_name(op));
  scope.add(onnx::make_node(op, scope.names_of(inputs), names, attributes));
  return scope.symbols(names);
}

}  // namespace onnxgrad
