// Heuristics that recognise, from its values, a tensor that was computed and not learned: masks,
// position tables, Fourier bases and filter banks. The parameter rules leave those untrained.
#pragma once

#include <optional>

#include "onnxgrad/tensor.hpp"

namespace onnxgrad::onnx {

// These take contiguous tensors of floats.

bool is_uniform(const Tensor& tensor);
/// It holds only zeros and one other value, and either that value is at most -1e4, or the tensor is
/// a matrix with both.
bool is_mask(const Tensor& tensor);
/// It has rank 3 or more and repeats one non-uniform row, as a constant-folded embedding lookup
/// does.
bool is_repeated_row(const Tensor& tensor);
/// A sinusoidal or rotary position table, or the geometric series of its frequencies.
bool is_position_table(const Tensor& tensor);
/// The sine or cosine rows of a DFT under any window, as the weight of a Conv or MatMul that
/// computes a spectrogram.
bool is_fourier_basis(const Tensor& tensor);
/// Filters that each pass a narrow band, as the kernels of a constant-Q transform do.
bool is_narrowband(const Tensor& tensor);
/// A matrix that maps each frequency bin to at most two neighbouring bands, as mel filters do.
bool is_filter_bank(const Tensor& tensor);
/// In a matrix of several rows, the one that is all zeros, if there is just one.
std::optional<int64_t> only_zero_row(const Tensor& tensor);
/// Its elements are 0, 1, 2 and so on.
bool is_count(const Tensor& tensor);

}  // namespace onnxgrad::onnx
