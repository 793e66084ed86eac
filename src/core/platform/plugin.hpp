// Parts that are loaded on demand, so that only their users need what they link.
#pragma once

#include <string>

namespace onnxgrad {

/// The function `onnxgrad_NAME` of libonnxgrad_NAME.so, which stays loaded. It is looked for beside
/// this code and where installing puts it, and only one of the same release is taken.
void* plugin_entry(const std::string& name);

}  // namespace onnxgrad
