// The graph that a Symbol belongs to, which receives a node for each call. NodeWriter records the
// nodes for a file, and EagerScope (custom_operators.cpp) lowers each one at once.
#pragma once

#include "onnx/io/proto.hpp"
#include "onnxgrad/symbol.hpp"

namespace onnxgrad {

class Symbol::Scope : public std::enable_shared_from_this<Scope> {
 public:
  virtual ~Scope() = default;

  virtual void add(onnx::NodeProto node) = 0;
  virtual DType dtype(const std::string& name) const = 0;
  virtual Shape shape(const std::string& name) = 0;
  /// A name that no tensor has yet.
  virtual std::string new_name(std::string_view op) = 0;

  /// A symbol for each name. An empty name gives an absent symbol.
  Symbols symbols(const std::vector<std::string>& names);
  /// The names of `results`, which must belong to this scope.
  std::vector<std::string> names_of(const Symbols& results) const;

  /// Set when the user's callback has returned. A symbol that it kept then fails when used.
  bool is_closed = false;
};

}  // namespace onnxgrad
