// Recognising, by their elements, tensors that were computed and not learned.
#pragma once

#include <optional>

#include "onnxgrad/tensor.hpp"

namespace onnxgrad::onnx {

// These take contiguous tensors of floats.

bool is_uniform(const Tensor& tensor);
/// It holds an infinite or huge negative number, or it is a matrix of zeros and one other value.
bool is_mask(const Tensor& tensor);
/// It has three axes or more, and its rows are all equal but not uniform, as a folded lookup is.
bool is_repeated_row(const Tensor& tensor);
/// Sines and cosines of positions, or the geometric series of their frequencies.
bool is_position_table(const Tensor& tensor);
/// Sines or cosines under any window, as a convolution or a product takes them for a spectrum.
bool is_fourier_basis(const Tensor& tensor);
/// Filters that each pass a narrow band, as the kernels of a constant-Q transform do.
bool is_narrowband(const Tensor& tensor);
/// A matrix that shares each frequency between two neighbouring bands at most, as a mel scale does.
bool is_filter_bank(const Tensor& tensor);
/// In a matrix of several rows, the one that is all zeros, if there is just one.
std::optional<int64_t> only_zero_row(const Tensor& tensor);
/// 0, 1, 2 and so on.
bool is_count(const Tensor& tensor);

}  // namespace onnxgrad::onnx
