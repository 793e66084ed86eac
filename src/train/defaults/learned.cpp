// A statistical test on a sample of rows. Every usual initialisation draws elements independently,
// or makes rows orthogonal. Training correlates the rows, and spreads their norms.
#include "train/defaults/learned.hpp"

#include <cmath>
#include <numeric>

#include "core/convert.hpp"
#include "core/shape.hpp"
#include "train/selection.hpp"

namespace onnxgrad {
namespace {

constexpr int64_t kSampledRows = 32, kSampledColumns = 512;

/// The element at a row-major index, whatever the tensor's strides.
double element_at(const Tensor& tensor, const void* elements, int64_t index) {
  int64_t offset = 0;
  for (int axis = tensor.rank(); axis-- > 0; index /= tensor.shape()[axis])
    offset += index % tensor.shape()[axis] * tensor.strides()[axis];
  double value = 0;
  load_elements(tensor.dtype(), advance(elements, offset, size_of(tensor.dtype())), 1, 1, &value);
  return value;
}

/// Views the tensor as a matrix [first axis longer than 1, rest], transposed if that gives fewer
/// rows, and returns an evenly spaced sample of its rows and columns.
std::vector<std::vector<double>> sampled_rows(const Tensor& tensor) {
  const int64_t first =
      *std::ranges::find_if(tensor.shape(), [](int64_t size) { return size > 1; });
  const int64_t rest = tensor.size() / first, rows = std::min(first, rest),
                columns = std::max(first, rest);
  const void* const elements = tensor.data();
  std::vector<std::vector<double>> sample(std::min(rows, kSampledRows));
  for (int64_t i = 0; i < std::ssize(sample); ++i) {
    const int64_t row = i * rows / std::ssize(sample);
    for (int64_t j = 0, count = std::min(columns, kSampledColumns); j < count; ++j) {
      const int64_t column = j * columns / count;
      sample[i].push_back(
          element_at(tensor, elements, first <= rest ? row * rest + column : column * rest + row));
    }
  }
  return sample;
}

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

bool is_layer_weight(const onnx::Weight& weight) {
  const Shape& shape = weight.storage().shape();
  return weight.kind == onnx::Weight::Parameter &&
         (weight.is_matrix || std::ssize(shape) - std::ranges::count(shape, 1) >= 2) &&
         weight.storage().size() > 1;
}

Age age_of(const onnx::Weight& weight) {
  std::vector<std::vector<double>> rows = sampled_rows(weight.storage());
  const auto columns = static_cast<double>(rows[0].size());
  const auto narrowest = static_cast<double>(rows.size() > 1 ? rows.size() : rows[0].size());
  std::erase_if(rows, [](const std::vector<double>& row) { return dot(row, row) == 0; });
  if (rows.empty()) return Age::Fresh;
  std::vector<double> squares;
  double largest = 0, correlation = 0, spread = 0;
  for (const std::vector<double>& row : rows) {
    for (size_t other = 0; other < squares.size(); ++other)
      correlation += std::pow(dot(row, rows[other]), 2) / (dot(row, row) * squares[other]);
    squares.push_back(dot(row, row));
    for (const double value : row) largest = std::max(largest, std::abs(value));
  }
  const auto count = static_cast<double>(rows.size());
  const double pairs = count * (count - 1) / 2;
  const double mean = std::accumulate(squares.begin(), squares.end(), 0.0) / count;
  for (const double square : squares) spread += std::pow(square / mean - 1, 2);
  // Test the rows' mean squared cosine, and the variance of their squared norms. For independent
  // normal elements, each ratio below is about 1. The bounds are 5 and 6 standard deviations above
  // that.
  if (pairs > 0 && (correlation * columns / pairs > 1 + 5 * std::sqrt(2 / pairs) ||
                    spread * columns / (2 * (count - 1)) > 1 + 6 * std::sqrt(2 / (count - 1))))
    return Age::Learned;
  // PyTorch draws a layer's weights uniformly within +-1 / sqrt(fan_in), where fan_in is one of the
  // matrix's two sizes.
  const bool is_in_range =
      largest <= 1 / std::sqrt(narrowest) && largest >= 0.4 / std::sqrt(columns);
  return (count >= 8 && columns >= 32) || is_in_range ? Age::Fresh : Age::Unknown;
}

Age age_of(const Model::State& model) {
  if (is_mostly_quantized(model)) return Age::Learned;
  std::map<Age, int> counts;
  std::vector<const onnx::Weight*> layers;
  for (const onnx::Weight& weight : model.weights.all()) {
    if (is_layer_weight(weight) && !contains(model.head, weight.name)) layers.push_back(&weight);
  }
  constexpr size_t kEnough = 24;
  for (size_t i = 0, count = std::min(layers.size(), kEnough); i < count; ++i)
    ++counts[age_of(*layers[i * layers.size() / count])];
  if (counts[Age::Learned] > 0 && 2 * counts[Age::Learned] >= counts[Age::Fresh])
    return Age::Learned;
  return counts[Age::Fresh] > 0 && counts[Age::Fresh] >= counts[Age::Unknown] ? Age::Fresh
                                                                              : Age::Unknown;
}

double typical_size(const onnx::Weight& weight) {
  constexpr int64_t kSampled = 1021;  // A prime, so that the sample aligns with no axis.
  const Tensor& tensor = weight.storage();
  const int64_t count = std::min(tensor.size(), kSampled);
  const void* const elements = tensor.data();
  double squares = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double value = element_at(tensor, elements, i * tensor.size() / count);
    if (std::isfinite(value)) squares += value * value;
  }
  return std::sqrt(squares / static_cast<double>(std::max<int64_t>(count, 1)));
}

}  // namespace onnxgrad
