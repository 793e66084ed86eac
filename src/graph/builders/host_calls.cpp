// The kernels of host calls.
#include "graph/builders/host_calls.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/fail.hpp"
#include "graph/builders.hpp"

namespace onnxgrad::ir {
namespace {

using Arguments = std::span<const Tensor>;

void list_true_positions(Arguments operands, Arguments results) {
  const auto* mask = operands[0].data<uint8_t>();
  auto* position = results[0].data<int64_t>();
  int64_t* const end = position + results[0].size();
  for (int64_t i = 0, size = operands[0].size(); i < size && position != end; ++i) {
    if (mask[i] != 0) *position++ = i;
  }
  std::fill(position, end, 0);
}

/// Maps `key` to an unsigned integer with the same ordering. All NaNs are equal and the largest,
/// and -0 equals +0.
template <class T>
uint64_t rank_of(T key) {
  if constexpr (std::is_floating_point_v<T>) {
    using Bits = std::conditional_t<sizeof key == 4, uint32_t, uint64_t>;
    constexpr Bits kSign = Bits{1} << (8 * sizeof key - 1);
    const Bits size = std::bit_cast<Bits>(key) & ~kSign;
    if (std::isnan(key)) return static_cast<Bits>(~Bits{0});
    return std::signbit(key) ? kSign - size : kSign + size;
  } else {
    return static_cast<uint64_t>(key) ^ (std::is_signed_v<T> ? uint64_t{1} << 63 : 0);
  }
}

/// One stable sort for each column, from the last to the first. An Entry holds the key's rank in
/// its high half, and the row's current position, which breaks ties, in its low half.
template <class T, class Entry>
void sort_rows(const Tensor& rows, const Tensor& result, bool descending) {
  constexpr int kHalf = 4 * sizeof(Entry);
  const int64_t length = rows.shape().end()[-2], width = rows.shape().back();
  const int64_t count = result.shape().back();
  std::vector<Entry> entries(length);
  std::vector<int64_t> order(length), earlier(length);
  for (int64_t set = 0, sets = result.size() / count; set < sets; ++set) {
    const T* const keys = rows.data<T>() + set * length * width;
    std::iota(order.begin(), order.end(), 0);
    for (int64_t column = width; column-- > 0;) {
      for (int64_t i = 0; i < length; ++i) {
        const uint64_t rank = rank_of(keys[order[i] * width + column]);
        entries[i] = Entry{descending ? ~rank : rank} << kHalf | static_cast<uint64_t>(i);
      }
      const int64_t wanted = column == 0 ? count : length;
      const auto end = entries.begin() + wanted;
      if (wanted * 32 <= length) {  // A heap pays off only for a few results.
        std::partial_sort(entries.begin(), end, entries.end());
      } else {
        std::nth_element(entries.begin(), end, entries.end());
        std::sort(entries.begin(), end);
      }
      std::swap(order, earlier);
      for (int64_t i = 0; i < wanted; ++i)
        order[i] = earlier[static_cast<size_t>(entries[i] << kHalf >> kHalf)];
    }
    std::copy_n(order.begin(), count, result.data<int64_t>() + set * count);
  }
}

/// Gauss-Jordan elimination of an `n` by `width` matrix. Returns the determinant of its left part,
/// which becomes the identity unless that is zero.
double eliminate(std::vector<double>& matrix, int64_t n, int64_t width) {
  const auto row = [&](int64_t index) { return matrix.data() + index * width; };
  double product = 1;
  for (int64_t column = 0; column < n; ++column) {
    int64_t best = column;
    for (int64_t i = column; i < n; ++i)
      best = std::abs(row(i)[column]) > std::abs(row(best)[column]) ? i : best;
    const double pivot = row(best)[column];
    if (pivot == 0) return 0;
    product *= best == column ? pivot : -pivot;
    if (best != column) std::swap_ranges(row(best), row(best) + width, row(column));
    for (int64_t j = 0; j < width; ++j) row(column)[j] /= pivot;
    for (int64_t i = 0; i < n; ++i) {
      const double factor = row(i)[column];
      for (int64_t j = 0; j < width && i != column; ++j) row(i)[j] -= factor * row(column)[j];
    }
  }
  return product;
}

void find_determinants(Arguments operands, Arguments results) {
  const int64_t n = operands[0].shape().back();
  for (int64_t i = 0, count = results[0].size(); i < count; ++i) {
    const double* const start = operands[0].data<double>() + i * n * n;
    std::vector<double> matrix(start, start + n * n);
    results[0].data<double>()[i] = eliminate(matrix, n, n);
  }
}

/// A cofactor is the determinant with its row replaced by a unit vector.
double cofactor(const double* given, int64_t n, int64_t index) {
  std::vector<double> matrix(given, given + n * n);
  std::fill_n(matrix.begin() + index / n * n, n, 0.0);
  matrix[index] = 1;
  return eliminate(matrix, n, n);
}

void find_cofactors(Arguments operands, Arguments results) {
  const int64_t n = operands[0].shape().back();
  for (int64_t first = 0, size = results[0].size(); first < size; first += n * n) {
    const double* const given = operands[0].data<double>() + first;
    std::vector<double> both(2 * n * n);
    for (int64_t i = 0; i < n; ++i) {
      std::copy_n(given + i * n, n, both.begin() + 2 * i * n);
      both[2 * i * n + n + i] = 1;
    }
    const double whole = eliminate(both, n, 2 * n);
    for (int64_t i = 0; i < n * n; ++i) {
      results[0].data<double>()[first + i] =
          whole != 0 ? whole * both[i % n * 2 * n + n + i / n] : cofactor(given, n, i);
    }
  }
}

}  // namespace

Value host_call(const Values& operands, const Type& type, HostKernel kernel, int batch_rank) {
  Values stopped;
  for (const Value operand : operands) stopped.push_back(stop_gradient(operand));
  return operands[0].graph().add(
      Op::HostCall, stopped, {type},
      std::make_shared<const Host>(Host{std::move(kernel), {}, batch_rank}));
}

Value true_positions(Value mask) {
  const auto count =
      static_cast<int64_t>(mask.graph().known(sum_all(cast(mask, DType::Int64))).item());
  return host_call({mask}, {DType::Int64, {count}}, list_true_positions);
}

Value sorted_order(Value rows, int64_t count, bool descending) {
  Shape shape(rows.shape().begin(), rows.shape().end() - 1);
  shape.back() = count;
  const auto sort_as = [&](DType key, auto sort) {
    const HostKernel kernel = [=](Arguments operands, Arguments results) {
      sort(operands[0], results[0], descending);
    };
    return host_call({cast(rows, key)}, {DType::Int64, shape}, kernel, rows.rank() - 2);
  };
  if (wide(rows.dtype()) == DType::Float32 && rows.size(-2) >> 32 == 0)
    return sort_as(DType::Float32, sort_rows<float, uint64_t>);
  if (is_float(rows.dtype())) return sort_as(DType::Float64, sort_rows<double, __uint128_t>);
  return is_unsigned(rows.dtype()) ? sort_as(DType::UInt64, sort_rows<uint64_t, __uint128_t>)
                                   : sort_as(DType::Int64, sort_rows<int64_t, __uint128_t>);
}

Value bit_cast(Value x, DType dtype) {
  if (bits_of(x.dtype()) != bits_of(dtype))
    fail("{} and {} have different numbers of bits", x.dtype(), dtype);
  if (x.dtype() == dtype) return x;
  return host_call({x}, {dtype, x.shape()}, [](Arguments operands, Arguments results) {
    std::memcpy(results[0].data(), operands[0].data(), results[0].bytes());
  });
}

Value determinant(Value x) {
  if (!is_float(x.dtype()) || x.rank() < 2 || x.size(-1) != x.size(-2))
    fail("it takes square matrices of floats, but got {} {}", x.dtype(), x.shape());
  static const auto kernel = std::make_shared<const Host>(
      Host{find_determinants,
           [](const Values& operands, const Values& /*results*/, const Values& gradients) {
             const Value cofactors =
                 operands[0].graph().add(Op::HostCall, operands, {operands[0].type()},
                                         std::make_shared<const Host>(Host{find_cofactors}));
             return Values{cofactors * unsqueeze(unsqueeze(gradients[0], -1), -1)};
           }});
  const Shape shape(x.shape().begin(), x.shape().end() - 2);
  return cast(
      x.graph().add(Op::HostCall, {cast(x, DType::Float64)}, {{DType::Float64, shape}}, kernel),
      x.dtype());
}

}  // namespace onnxgrad::ir
