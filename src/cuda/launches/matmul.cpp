// Batched GEMM through cuBLASLt, C[M, N] = A[M, K] * B[K, N], with split-K for small results. An
// operand whose type or layout the library cannot take is copied first. If the library has no
// algorithm, a generated reduction takes over.
#include <limits>

#include "cuda/launches/specs.hpp"
#include "cuda/plan.hpp"

namespace onnxgrad::cuda {
namespace {

/// Returns `view` if cuBLASLt can take it as `dtype`, in the order that `by_rows` asks for (if
/// any), with each row or column starting at a multiple of `alignment` bytes. Otherwise returns a
/// padded view that meets all this, without memory yet, to copy it to.
View as_matrix(const View& view, DType dtype, std::optional<bool> by_rows, uint32_t alignment) {
  const std::optional<MatmulSpec::Matrix> given = matrix_of(view);
  if (view.dtype == dtype && given && by_rows.value_or(given->by_rows) == given->by_rows &&
      given->alignment >= alignment)
    return view;
  const bool stays =
      by_rows.value_or(std::abs(view.strides.back()) <= std::abs(view.strides.end()[-2]));
  Shape shape = (stays ? view : transposed(view)).shape;
  const int64_t length = shape.back(),
                grain = ceil_div(alignment, static_cast<int64_t>(size_of(dtype)));
  shape.back() = grain * ceil_div(length, grain);
  const View copy = sliced(dense_view(dtype, shape), shape.size() - 1, 0, length);
  return stays ? copy : transposed(copy);
}

/// The alignment to ask for. Tensor cores are several times slower on unaligned rows, so a large
/// GEMM is worth a copy.
uint32_t alignment_for(const View& a, const View& b, bool has_tensor_cores) {
  constexpr int64_t kShortestSide = 64, kLeastTerms = 1 << 27;
  const int64_t columns = b.shape.back();
  const bool is_large = std::min({a.shape.end()[-2], a.shape.back(), columns}) >= kShortestSide &&
                        a.size() * columns >= kLeastTerms;
  return has_tensor_cores && is_large ? kDeviceAlignment : 1;
}

/// What cuBLASLt adds to a product itself: a vector to each row, and a matrix of the result's
/// layout.
struct Addends {
  std::optional<View> bias{}, residual{};
};

/// `left` and `right` are what `as_matrix` has made of `a` and `b`. With addends, the result must
/// be `preferred` itself.
std::optional<View> try_product(Plan& plan, const View& a, const View& b, const View& left,
                                const View& right, const View& preferred, bool tf32,
                                uint32_t alignment, const Addends& addends = {}) {
  const auto& [bias, residual] = addends;
  const bool stays_narrow = size_of(left.dtype) == 2 && preferred.dtype == left.dtype;
  const View result =
      as_matrix(preferred, stays_narrow ? left.dtype : DType::Float32, true, alignment);
  const int64_t rows = a.shape.end()[-2], columns = b.shape.back();
  const MatmulSpec spec{*matrix_of(left),
                        *matrix_of(right),
                        *matrix_of(result),
                        result.size() / (rows * columns),
                        rows,
                        columns,
                        a.shape.back(),
                        tf32,
                        bias.has_value(),
                        residual.has_value()};
  const int64_t largest =
      std::max({spec.batches, rows, columns, spec.depth, spec.a.pitch, spec.b.pitch, spec.c.pitch});
  if (largest > std::numeric_limits<int32_t>::max() || ((bias || residual) && result != preferred))
    return std::nullopt;
  // cuBLASLt allows a float32 bias with 16-bit operands, but that is little used, so it is avoided.
  if (bias && result.dtype != left.dtype) return std::nullopt;
  const std::shared_ptr<Routine> routine = plan.context.routine(spec);
  if (!routine) return std::nullopt;
  std::vector<View> placed{plan.scratch(left), plan.scratch(right), plan.scratch(result)};
  add_copy(plan, a, placed[0]);
  add_copy(plan, b, placed[1]);
  if (bias) {
    const bool suits = bias->dtype == result.dtype && alignment_of(*bias) == kDeviceAlignment;
    add_copy(
        plan, *bias,
        placed.emplace_back(suits ? *bias : plan.scratch(dense_view(result.dtype, bias->shape))));
  }
  if (residual) placed.push_back(*residual);
  plan.call(routine, placed);
  return placed[2];
}

/// FP8 kernels need both operands contiguous along K, in whole groups of 16 bytes.
bool suits_eight_bits(const Gpu& gpu, const View& a, const View& b) {
  const std::array types{a.dtype, b.dtype};
  return gpu.architecture() >= 89 && contains(types, DType::Float8E4M3FN) &&
         (a.dtype == b.dtype || contains(types, DType::Float8E5M2)) && a.shape.back() % 16 == 0 &&
         b.shape.back() % 16 == 0;
}

/// The slow fallback: an expression over [batch..., M, K, N] that multiplies, and sums over K.
View add_plain_product(Plan& plan, View a, View b, const View& preferred) {
  const auto spread = [](View view, int64_t place, int64_t size) {
    view.shape.insert(view.shape.end() - place, size);
    view.strides.insert(view.strides.end() - place, 0);
    return flattened(view);
  };
  for (View* operand : {&a, &b}) {
    if (operand->rounding == DType::Undefined) continue;
    const View copy = plan.scratch(dense_view(operand->rounding, operand->shape));
    add_copy(plan, std::exchange(*operand, copy), copy);
  }
  View result = plan.scratch(preferred);
  ir::Expression sum{result.size() * a.shape.back(), {}, {}, {}, {}};
  const int left = sum.load(spread(a, 0, b.shape.back()));
  const int right = sum.load(spread(b, 2, a.shape.end()[-2]));
  const int term =
      sum.add({ir::Instruction::Apply, DType::Float32, ir::ScalarOp::Mul, {left, right, -1}});
  sum.stores.push_back({term, spread(result, 1, a.shape.back()), ir::Combiner::Sum});
  add_expression(plan, sum);
  return result;
}

/// In the type from `arithmetic_for`.
std::optional<View> try_usual_product(Plan& plan, const View& a, const View& b,
                                      const View& preferred, const Addends& addends = {}) {
  const auto [dtype, tf32] = arithmetic_for(a.seen_as(), b.seen_as(), plan.context.options.tf32);
  const uint32_t alignment = alignment_for(a, b, tf32 || dtype != DType::Float32);
  return try_product(plan, a, b, as_matrix(a, dtype, {}, alignment),
                     as_matrix(b, dtype, {}, alignment), preferred, tf32, alignment, addends);
}

/// A GEMM without split-K. It tries FP8, then the usual types, then the fallback.
View add_whole_product(Plan& plan, const View& a, const View& b, const View& preferred) {
  std::optional<View> result;
  if (suits_eight_bits(*plan.context.gpu, a, b))
    result = try_product(plan, a, b, as_matrix(a, a.dtype, true, 1),
                         as_matrix(b, b.dtype, false, 1), preferred, false, 1);
  if (!result) result = try_usual_product(plan, a, b, preferred);
  return result ? *result : add_plain_product(plan, a, b, preferred);
}

/// The slices of K for split-K, or 1.
int64_t parts_for(const Plan& plan, const View& a, const View& result) {
  constexpr int64_t kEnoughTiles = 256, kTileSide = 64, kLeastDepth = 256, kFewestParts = 4;
  const int64_t rows = a.shape.end()[-2], depth = a.shape.back(), columns = result.shape.back();
  const int64_t tiles =
      result.size() / rows / columns * ceil_div(rows, kTileSide) * ceil_div(columns, kTileSide);
  int64_t parts = std::min(2 * kEnoughTiles / tiles, depth / kLeastDepth);
  while (parts >= kFewestParts && depth % (8 * parts) != 0) --parts;
  return parts >= kFewestParts && plan.context.options.split_k ? parts : 1;
}

/// What the launch's expression adds to the product, if that is all that it does.
std::optional<Addends> addends_in(const ir::Launch& launch) {
  const ir::Expression& own = launch.expression;
  const View& product = launch.product;
  const auto is_like_product = [&](const View& view) {
    return view.is_plain() && view.dtype == product.dtype;
  };
  // A sum of the product and n loads, each used once, has n + 1 leaves and n Adds.
  if (own.loads.empty() || own.code.size() != 2 * own.loads.size() + 1 || own.stores.size() != 1 ||
      !own.overflow_counts.empty() || launch.commits)
    return std::nullopt;
  const ir::Store& store = own.stores[0];
  const auto is_leaf_or_add = [](const ir::Instruction& each) {
    return each.kind != ir::Instruction::Apply || each.op == ir::ScalarOp::Add;
  };
  if (!std::ranges::all_of(own.code, is_leaf_or_add) || store.value != std::ssize(own.code) - 1 ||
      store.reduces() || !is_like_product(store.view))
    return std::nullopt;
  Addends found;
  for (const View& load : own.loads) {
    if (load.buffer == ir::kIotaBuffer || !load.picks.empty() || load.rounding != DType::Undefined)
      return std::nullopt;
    if (!found.residual && is_like_product(load)) {
      found.residual.emplace(product).buffer = load.buffer;
    } else if (!found.bias && load.strides == Strides{0, 1} &&
               load.shape[1] == product.shape.back() && product.strides.back() == 1) {
      found.bias = entry_of(load, 0);
    } else {
      return std::nullopt;
    }
  }
  return found;
}

/// Split-K. With a large K and a small result, most of the GPU would be idle. So slices of K become
/// a batch axis, and a second kernel adds their results.
View add_in_parts(Plan& plan, View a, View b, const View& preferred, int64_t parts) {
  const auto rank = static_cast<int>(a.shape.size());
  for (const auto& [view, axis] : {std::pair(&a, rank - 1), {&b, rank - 2}}) {
    const int64_t stride = (view->shape[axis] /= parts) * view->strides[axis];
    view->shape.insert(view->shape.end() - 2, parts);
    view->strides.insert(view->strides.end() - 2, stride);
  }
  View sums = preferred;
  sums.shape.insert(sums.shape.end() - 2, parts);
  const View terms = add_whole_product(plan, a, b, dense_view(DType::Float32, sums.shape));
  View result = plan.scratch(preferred);
  sums = {result.buffer, result.offset, result.dtype, sums.shape, result.strides};
  sums.strides.insert(sums.strides.end() - 2, 0);
  ir::Expression sum{terms.size(), {}, {}, {}, {}};
  sum.stores.push_back({sum.load(flattened(terms)), flattened(sums), ir::Combiner::Sum});
  add_expression(plan, sum);
  return result;
}

}  // namespace

View add_gemm(Plan& plan, const View& a, const View& b, const View& preferred) {
  const int64_t parts = parts_for(plan, a, preferred);
  return parts > 1 ? add_in_parts(plan, a, b, preferred, parts)
                   : add_whole_product(plan, a, b, preferred);
}

void add_matmul(Plan& plan, const ir::Launch& launch) {
  const View &a = launch.inputs[0], &b = launch.inputs[1];
  if (const std::optional<Addends> addends = addends_in(launch);
      addends && parts_for(plan, a, launch.product) == 1 && size_of(a.seen_as()) > 1) {
    View target = launch.product;
    target.buffer = launch.expression.stores[0].view.buffer;
    if (try_usual_product(plan, a, b, target, *addends)) return;
  }
  add_epilogue(plan, launch, add_gemm(plan, a, b, result_buffer_for(plan, launch)));
}

void add_gemm_into(Plan& plan, const View& a, const View& b, const View& target) {
  add_copy(plan, add_gemm(plan, a, b, target), target);
}

}  // namespace onnxgrad::cuda
