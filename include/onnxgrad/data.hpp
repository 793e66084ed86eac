// Data to train and evaluate on.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <variant>

#include "onnxgrad/tensor.hpp"

namespace onnxgrad {

/// Gives the next batch of one pass over the data, or nothing at its end.
using NextBatch = std::function<std::optional<Tensors>()>;
/// Starts a pass. It is called once for each epoch.
using Batches = std::function<NextBatch()>;

/// Whole arrays with one row for each sample, the path of an .npz or .safetensors file of such, or
/// batches.
using Data = std::variant<Tensors, std::filesystem::path, Batches>;

/// Arrays of types that a tensor cannot hold, such as strings, are left out, unless they are in
/// `needed`, which is an error.
Tensors read_npz(const std::filesystem::path& path, const std::vector<std::string>& needed = {});
/// The same, or by its extension a .safetensors file, whose arrays must not be written.
Tensors read_arrays(const std::filesystem::path& path, const std::vector<std::string>& needed = {});
/// NumPy has no bfloat16 or 8-bit floats, so those are written as float32.
void write_npz(const std::filesystem::path& path, const Tensors& arrays);

}  // namespace onnxgrad
