// NumPy's archives.
#pragma once

#include "data/arrays/arrays.hpp"

namespace onnxgrad::data {

/// With `only_needed`, the other arrays are undefined tensors. An error does not name the file.
Arrays open_npz(const std::filesystem::path& path, const std::vector<std::string>& needed,
                bool only_needed);

}  // namespace onnxgrad::data
