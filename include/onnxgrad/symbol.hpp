// Writing ONNX nodes as function calls, for a Builder and for operators of one's own.
#pragma once

#include <variant>

#include "onnxgrad/tensor.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

using AttributeValue = std::variant<int64_t, double, std::string, std::vector<int64_t>,
                                    std::vector<double>, std::vector<std::string>, Tensor>;
using NodeAttributes = std::map<std::string, AttributeValue, std::less<>>;

/// A tensor of a graph that is being made. A default one is an absent input.
class Symbol {
 public:
  class Scope;
  Symbol() = default;
  Symbol(std::shared_ptr<Scope> scope, std::string name)
      : scope_(std::move(scope)), name_(std::move(name)) {}

  explicit operator bool() const { return scope_ != nullptr; }
  const std::string& name() const { return name_; }
  DType dtype() const;
  /// Known only while a model is compiled. Elsewhere, it raises.
  Shape shape() const;
  /// A constant in the same graph. A number takes this tensor's type.
  Symbol constant(const Tensor& value) const;
  Symbol constant(double number) const;

  /// For the library's own use.
  Scope& scope() const;

 private:
  std::shared_ptr<Scope> scope_;
  std::string name_;
};

using Symbols = std::vector<Symbol>;

/// Adds a node. Outside the standard domain, `op` is "domain.Name".
Symbols call_many(std::string_view op, const Symbols& inputs, size_t outputs,
                  const NodeAttributes& attributes = {});
inline Symbol call(std::string_view op, const Symbols& inputs,
                   const NodeAttributes& attributes = {}) {
  return call_many(op, inputs, 1, attributes)[0];
}

inline Symbol operator-(const Symbol& x) { return call("Neg", {x}); }

#define ONNXGRAD_OPERATOR(sign, op)                                                          \
  inline Symbol operator sign(const Symbol& a, const Symbol& b) { return call(op, {a, b}); } \
  inline Symbol operator sign(const Symbol& a, double b) { return a sign a.constant(b); }    \
  inline Symbol operator sign(double a, const Symbol& b) { return b.constant(a) sign b; }
ONNXGRAD_OPERATOR(+, "Add")
ONNXGRAD_OPERATOR(-, "Sub")
ONNXGRAD_OPERATOR(*, "Mul")
ONNXGRAD_OPERATOR(/, "Div")
#undef ONNXGRAD_OPERATOR

}  // namespace onnxgrad
#pragma GCC visibility pop
