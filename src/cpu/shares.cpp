// Reading masks and drawing numbers for a few rows at a time.
#include "cpu/shares.hpp"

#include "cpu/view_walk.hpp"
#include "graph/attention.hpp"

namespace onnxgrad::cpu {

Matrix rows_of_head(const Frame& frame, const ir::View& view, int64_t head, Range rows) {
  const size_t axis = view.shape.size() - 2;
  const int64_t offset = offset_of(view, head, axis) + rows.first * view.strides[axis];
  return {view.dtype,
          advance(frame.at(view), offset, size_of(view.dtype)),
          {rows.count, view.shape.back(), view.strides[axis], view.strides.back()}};
}

Shares::Shares(const Setting& setting, Kernel& owner, int64_t rows, bool narrows)
    : simd_(setting.simd),
      step_(setting.step),
      narrows_(narrows),
      queries_(step_.inputs[ir::Bias].shape.end()[-2]),
      keys_(step_.inputs[ir::Bias].shape.back()),
      pitch_(round_up(keys_, 2 * kMostLanes) + kMostLanes),
      together_(std::clamp<int64_t>(2048 / keys_, 1, Scores::kMostRows)) {
  products_[0] = {owner.worker_bytes, rows * pitch_};
  if (step_.op == ir::Op::AttentionGrad) products_[1] = {owner.worker_bytes, rows * pitch_};
  for (Scratch<float>& mask : masks_) mask = {owner.worker_bytes, together_ * pitch_};
  drawn_ = {owner.worker_bytes, together_ * pitch_};
}

/// Absent if all of the mask is neutral, as one that was not given is.
Lines<const float> Shares::mask_rows(Context& context, int operand, Range rows,
                                     int64_t keys) const {
  std::optional<Lines<const float>>& known = context.masks[operand - ir::Visible];
  if (known) return *known;
  const Matrix mask = rows_of_head(context.frame, step_.inputs[operand], context.head, rows);
  const int64_t pitch = mask.block.row_stride, stride = mask.block.column_stride;
  Lines<const float> lines{static_cast<const float*>(mask.data), pitch};
  if (mask.dtype != DType::Float32 || stride != 1) {
    float* const values = masks_[operand - ir::Visible].in(context.scratch);
    simd_.load_block(
        mask.dtype, mask.data,
        pitch == 0 ? Block{1, keys_, 0, stride} : Block{rows.count, keys, pitch, stride}, values,
        pitch_);
    const bool is_neutral =
        pitch == 0 && stride == 0 && values[0] == (operand == ir::Bias ? 0.0F : 1.0F);
    lines = {is_neutral ? nullptr : values, pitch == 0 ? 0 : pitch_};
  }
  if (pitch == 0) known = lines;
  return lines;
}

Scores Shares::masks_of(Context& context, Range rows, int64_t keys) const {
  const auto& scoring = std::get<ir::Scoring>(step_.attributes);
  return {rows.count,
          keys,
          static_cast<float>(scoring.scale),
          static_cast<float>(scoring.fill),
          scoring.zero_if_undefined,
          *context.frame.at<float>(step_.inputs[ir::Ratio]),
          mask_rows(context, ir::Visible, rows, keys),
          mask_rows(context, ir::Bias, rows, keys)};
}

int64_t Shares::reach(Context& context, Range rows) const {
  int64_t keys = 0;
  for (int64_t row = rows.end(); row-- > rows.first && keys < keys_;) {
    const int64_t own = simd_.reach(masks_of(context, {row, 1}, keys_));
    keys = std::max(keys, round_up(own, simd_.panel_columns));
  }
  return std::min(keys, keys_);
}

Lines<float> Shares::products(const Context& context, bool of_gradient) const {
  return {products_[of_gradient ? 1 : 0].in(context.scratch), pitch_};
}

void Shares::announce(const Context& context, bool of_gradient, Range rows, Ahead& ahead) const {
  constexpr int64_t kFewestElements = 1 << 17;
  if (of_gradient && step_.outputs.size() <= ir::kBiasGradient) return;
  const ir::View& view = of_gradient ? step_.outputs[ir::kBiasGradient] : step_.inputs[ir::Bias];
  if (view.strides.end()[-2] != 0 && view.distinct_size() >= kFewestElements)
    rows_of_head(context.frame, view, context.head, rows)
        .announce(ahead, of_gradient ? Ahead::Write : Ahead::Read);
}

void Shares::compute(Context& context, Range rows, int64_t keys, Ahead& ahead) const {
  ahead.spread_over(rows.count);
  for (int64_t done = 0; done < rows.count; done += together_) {
    const Range some = rows.piece(done / together_, together_);
    Scores job = masks_of(context, some, keys);
    if (job.ratio != 0) {
      job.drawn = {drawn_.in(context.scratch), pitch_};
      for (int64_t i = 0; i < some.count; ++i) {
        simd_.draw(*context.frame.at<uint64_t>(step_.inputs[ir::RandomKey]),
                   (context.head * queries_ + some.first + i) * keys_, {1, keys, 0, 1},
                   drawn_.in(context.scratch) + i * pitch_);
      }
    }
    job.shares = {products(context, false)[done], pitch_};
    if (step_.op == ir::Op::AttentionGrad) job.slopes = {products(context, true)[done], pitch_};
    if (step_.outputs.size() > ir::kBiasGradient) {
      const Matrix place =
          rows_of_head(context.frame, step_.outputs[ir::kBiasGradient], context.head, some);
      job.for_bias = {static_cast<float*>(const_cast<void*>(place.data)), place.block.row_stride};
      for (int64_t i = 0; i < some.count; ++i)
        std::fill(job.for_bias[i] + keys, job.for_bias[i] + keys_, 0.0F);
    }
    job.narrows = narrows_;
    job.ahead = &ahead;
    simd_.attend(job);
  }
}

Matrix Shares::result(const Context& context, bool of_gradient, Range rows, int64_t keys) const {
  Matrix matrix = Matrix::of_floats(products(context, of_gradient).first, rows.count, keys, pitch_);
  if (!narrows_) return matrix;
  matrix.dtype = DType::BFloat16;
  matrix.block.row_stride *= 2;
  return matrix;
}

}  // namespace onnxgrad::cpu
