// Reads NumPy's .npz archives.
#pragma once

#include "data/arrays/arrays.hpp"

namespace onnxgrad::data {

/// With `only_needed`, arrays not in `needed` are listed as undefined tensors. Errors do not name
/// the file, so the caller should.
Arrays open_npz(const std::filesystem::path& path, const std::vector<std::string>& needed,
                bool only_needed);

}  // namespace onnxgrad::data
