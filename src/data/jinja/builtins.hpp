// The filters, tests, methods and global functions that a template can call.
#pragma once

#include <vector>

#include "data/jinja/value.hpp"

namespace onnxgrad::data::jinja {

struct Call {
  Work& work;
  Value self;  // What a filter, test or method is applied to.
  std::vector<Value> positional = {};
  std::vector<Value> named = {};  // Names alternate with their values.
};

using Builtin = Value (*)(Call&);
enum class Family : uint8_t { Filter, Test, Method, Function };

/// Null if there is none of that name.
Builtin find_builtin(Family family, std::string_view name);
/// Refuses by name one that there is not.
Value call_builtin(Family family, std::string_view name, Call& call);

}  // namespace onnxgrad::data::jinja
