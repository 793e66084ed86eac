// What symbols belong to.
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

  /// Absent for an empty name.
  Symbols symbols(const std::vector<std::string>& names);
  /// The names of `results`, which must be its own.
  std::vector<std::string> names_of(const Symbols& results) const;

  /// Symbols can outlive the call that they were given to.
  bool is_closed = false;
};

}  // namespace onnxgrad
