// Each form of product that this CPU has, whatever the cost model would choose.
#include "cpu/gemm/microkernel.hpp"

#include "support.hpp"

namespace onnxgrad::testing {
namespace {

using cpu::Matrix;
using cpu::Microkernel;

template <class Test>
void in_every_form(const Test& test) {
  for (const cpu::Isa isa : cpu::available_isas()) {
    const cpu::Simd& simd = cpu::simd_for(isa);
    std::vector<Microkernel::Form> forms{Microkernel::Fma};
    if (simd.multiply_pairs != nullptr) forms.push_back(Microkernel::Bf16Dot);
    if (simd.amx.multiply != nullptr) forms = {Microkernel::AmxBf16, Microkernel::AmxBf16x3};
    for (const Microkernel::Form form : forms) {
      SCOPED_TRACE(::testing::Message() << simd.name << " " << int{form});
      test(Microkernel(simd, form));
    }
  }
}

Matrix matrix_of(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  return {tensor.dtype(), tensor.data(), {shape[0], shape[1], shape[1], 1}};
}

Tensor filled(int64_t size, float value) {
  Tensor tensor(DType::Float32, {size});
  std::fill_n(tensor.data<float>(), size, value);
  return tensor;
}

/// Added to `start`. Scratch is full of NaN, and has no room to spare.
std::vector<float> product_of(const Microkernel& microkernel, const Matrix& a, const Matrix& b,
                              float start = 0) {
  const int64_t rows = a.block.rows, depth = a.block.columns, columns = b.block.columns;
  const int64_t pitch = round_up(columns, cpu::kMostLanes);
  const Tensor left = filled(microkernel.a_size(rows, depth), NAN);
  const Tensor right = filled(microkernel.b_size(depth, columns), NAN);
  const Tensor sums = filled((rows + 1) * pitch, start);
  const int64_t first = depth > 32 ? 32 : 0;
  for (const cpu::Range part : {cpu::Range{0, first}, {first, depth - first}}) {
    if (part.count > 0)
      microkernel.pack_b(b.part(part, {0, columns}), part.first, depth, right.data<float>());
  }
  cpu::MicrokernelArgs job{};
  job.n = columns;
  job.c = sums.data<float>();
  job.ldc = pitch;
  job.accumulate = start != 0;
  microkernel.set_a(a, left.data<float>(), job);
  microkernel.set_b(right.data<float>(), depth, job);
  microkernel.multiply(job);
  EXPECT_EQ(job.c[rows * pitch], start);
  std::vector<float> result;
  for (int64_t row = 0; row < rows; ++row)
    result.insert(result.end(), job.c + row * pitch, job.c + row * pitch + columns);
  return result;
}

// Small whole numbers are exact in every type, and so are their sums in any order.
TEST(Microkernel, AnySizesTypesAndStrides) {
  std::mt19937 generator(0);
  const std::array dtypes{DType::Float32, DType::BFloat16, DType::Float16, DType::Float8E4M3FN};
  const auto size = [&](int64_t most) -> int64_t {
    return generator() % 3 == 0 ? 32 * (1 + generator() % 2) : 1 + generator() % most;
  };
  struct Operand {
    Tensor stored;
    Matrix matrix;
    std::vector<float> values;  // In the order of `stored`.

    float at(int64_t row, int64_t column) const {
      return values[row * matrix.block.row_stride + column * matrix.block.column_stride];
    }
  };
  const auto draw = [&](int64_t rows, int64_t columns) {
    const int64_t step = generator() % 5 == 0 ? 2 : 1;
    std::vector<float> values(rows * columns * step);
    for (float& value : values) value = static_cast<float>(generator() % 15) - 7;
    const Tensor stored =
        Tensor::from({std::ssize(values)}, values).astype(dtypes[generator() % dtypes.size()]);
    const cpu::Block block = generator() % 2 == 0 ? cpu::Block{rows, columns, columns * step, step}
                                                  : cpu::Block{rows, columns, step, rows * step};
    return Operand{stored, {stored.dtype(), stored.data(), block}, values};
  };
  for (int round = 0; round < 80; ++round) {
    const int64_t rows = round < 12 ? 1 + round % 2 : size(48), depth = size(170),
                  columns = size(150);
    SCOPED_TRACE(::testing::Message() << round << ": " << rows << " " << depth << " " << columns);
    const Operand a = draw(rows, depth), b = draw(depth, columns);
    const auto start = static_cast<float>(round / 2 % 2);
    std::vector<float> expected(rows * columns, start);
    for (int64_t i = 0; i < rows * columns; ++i) {
      for (int64_t k = 0; k < depth; ++k)
        expected[i] += a.at(i / columns, k) * b.at(k, i % columns);
    }
    in_every_form([&](const Microkernel& microkernel) {
      EXPECT_EQ(product_of(microkernel, a.matrix, b.matrix, start), expected);
    });
  }
}

TEST(Microkernel, Float32KeepsAllItsDigitsWithoutBias) {
  constexpr int64_t kSide = 128;
  std::mt19937 generator(0);
  const Tensor a = random_tensor(generator, {kSide, 1}, 0.1, 9);
  const Tensor b = random_tensor(generator, {1, kSide}, 0.1, 9);
  const Tensor one = Tensor::from({1, 1}, std::vector{1.0F});
  in_every_form([&](const Microkernel& microkernel) {
    if (microkernel.is_narrow()) return;
    EXPECT_EQ(product_of(microkernel, matrix_of(a), matrix_of(one)), a.to_vector<float>());
    EXPECT_EQ(product_of(microkernel, matrix_of(one), matrix_of(b)), b.to_vector<float>());
    const std::vector<float> found = product_of(microkernel, matrix_of(a), matrix_of(b));
    double total = 0, worst = 0;
    for (int64_t i = 0; i < kSide * kSide; ++i) {
      const double error =
          found[i] / (double{a.data<float>()[i / kSide]} * b.data<float>()[i % kSide]) - 1;
      total += error;
      worst = std::max(worst, std::abs(error));
    }
    EXPECT_LT(worst, 0x1p-21);
    EXPECT_LT(std::abs(total) / (kSide * kSide), 0x1p-28);
  });
}

TEST(Microkernel, InfinitiesAndNaNActAsInFloat32) {
  const float largest = std::numeric_limits<float>::max();
  const std::vector<float> numbers{0, 1, -0.3F, 0.999F, 1e-9F, largest, INFINITY, -INFINITY, NAN};
  const int64_t count = std::ssize(numbers);
  const Tensor column = Tensor::from({count, 1}, numbers);
  in_every_form([&](const Microkernel& microkernel) {
    if (microkernel.is_narrow()) return;
    const std::vector<float> found =
        product_of(microkernel, matrix_of(column), matrix_of(column).transposed());
    for (int64_t i = 0; i < count * count; ++i) {
      const float a = numbers[i / count], b = numbers[i % count];
      SCOPED_TRACE(::testing::Message() << a << " " << b);
      if (std::isnan(a * b)) {
        EXPECT_TRUE(std::isnan(found[i]));
      } else if (a == largest && b == largest) {
        EXPECT_FALSE(std::isfinite(found[i]));  // Terms of both signs overflow.
      } else {
        EXPECT_FLOAT_EQ(found[i], a * b);
      }
    }
  });
}

}  // namespace
}  // namespace onnxgrad::testing
