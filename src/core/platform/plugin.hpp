// Plug-ins: shared libraries that are loaded on demand, so that dependencies such as MPI are needed
// only by those who use them.
#pragma once

#include <string>

namespace onnxgrad {

/// The function `onnxgrad_NAME` of libonnxgrad_NAME.so, which stays loaded. It is looked for beside
/// this code and where installing puts it, and only one of the same release is taken.
void* plugin_entry(const std::string& name);

}  // namespace onnxgrad
