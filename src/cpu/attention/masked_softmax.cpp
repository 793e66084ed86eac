// Loads the masks and draws dropout's random numbers for a few rows at a time, and calls the vector
// loop in cpu/simd/masked_softmax.cpp.
#include "cpu/attention/masked_softmax.hpp"

#include "cpu/view_walk.hpp"
#include "graph/builders/attention.hpp"

namespace onnxgrad::cpu {

Matrix rows_of_head(const Frame& frame, const ir::View& view, int64_t head, Range rows) {
  const size_t axis = view.shape.size() - 2;
  const int64_t offset = offset_of(view, head, axis) + rows.first * view.strides[axis];
  return {view.dtype,
          advance(frame.at(view), offset, size_of(view.dtype)),
          {rows.count, view.shape.back(), view.strides[axis], view.strides.back()}};
}

MaskedSoftmax::MaskedSoftmax(const KernelSpec& spec, Kernel& owner, int64_t rows, bool narrows)
    : simd_(spec.simd),
      launch_(spec.launch),
      narrows_(narrows),
      queries_(launch_.inputs[ir::Bias].shape.end()[-2]),
      keys_(launch_.inputs[ir::Bias].shape.back()),
      pitch_(round_up(keys_, 2 * kMostLanes) + kMostLanes),
      together_(std::clamp<int64_t>(2048 / keys_, 1, Scores::kMostRows)) {
  products_[0] = {owner.worker_bytes, rows * pitch_};
  if (launch_.op == ir::Op::AttentionGrad) products_[1] = {owner.worker_bytes, rows * pitch_};
  for (Scratch<float>& mask : masks_) mask = {owner.worker_bytes, together_ * pitch_};
  drawn_ = {owner.worker_bytes, together_ * pitch_};
}

/// Rows of the visibility mask or of the bias, as float32. They are null if the operand is a
/// broadcast scalar with no effect, which is how an absent one is represented.
Lines<const float> MaskedSoftmax::mask_rows(HeadWork& work, int operand, Range rows,
                                            int64_t keys) const {
  std::optional<Lines<const float>>& known = work.masks[operand - ir::Visible];
  if (known) return *known;
  const Matrix mask = rows_of_head(work.frame, launch_.inputs[operand], work.head, rows);
  const int64_t pitch = mask.block.row_stride, stride = mask.block.column_stride;
  Lines<const float> lines{static_cast<const float*>(mask.data), pitch};
  if (mask.dtype != DType::Float32 || stride != 1) {
    float* const values = masks_[operand - ir::Visible].in(work.scratch);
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

Scores MaskedSoftmax::masks_of(HeadWork& work, Range rows, int64_t keys) const {
  const auto& scoring = std::get<ir::Scoring>(launch_.attributes);
  return {rows.count,
          keys,
          static_cast<float>(scoring.scale),
          static_cast<float>(scoring.fill),
          scoring.zero_if_undefined,
          *work.frame.at<float>(launch_.inputs[ir::Ratio]),
          mask_rows(work, ir::Visible, rows, keys),
          mask_rows(work, ir::Bias, rows, keys)};
}

int64_t MaskedSoftmax::reach(HeadWork& work, Range rows) const {
  int64_t keys = 0;
  for (int64_t row = rows.end(); row-- > rows.first && keys < keys_;) {
    const int64_t own = simd_.reach(masks_of(work, {row, 1}, keys_));
    keys = std::max(keys, round_up(own, simd_.panel_columns));
  }
  return std::min(keys, keys_);
}

Lines<float> MaskedSoftmax::products(const HeadWork& work, bool of_gradient) const {
  return {products_[of_gradient ? 1 : 0].in(work.scratch), pitch_};
}

void MaskedSoftmax::prefetch(const HeadWork& work, bool of_gradient, Range rows,
                             Prefetcher& prefetcher) const {
  constexpr int64_t kFewestElements = l2_floats(1, 2);
  if (of_gradient && launch_.outputs.size() <= ir::kBiasGradient) return;
  const ir::View& view =
      of_gradient ? launch_.outputs[ir::kBiasGradient] : launch_.inputs[ir::Bias];
  if (view.strides.end()[-2] != 0 && view.distinct_size() >= kFewestElements)
    rows_of_head(work.frame, view, work.head, rows)
        .prefetch(prefetcher, of_gradient ? Prefetcher::Write : Prefetcher::Read);
}

void MaskedSoftmax::compute(HeadWork& work, Range rows, int64_t keys,
                            Prefetcher& prefetcher) const {
  prefetcher.spread_over(rows.count);
  for (int64_t done = 0; done < rows.count; done += together_) {
    const Range some = rows.piece(done / together_, together_);
    Scores job = masks_of(work, some, keys);
    if (job.ratio != 0) {
      job.drawn = {drawn_.in(work.scratch), pitch_};
      for (int64_t i = 0; i < some.count; ++i) {
        simd_.draw(*work.frame.at<uint64_t>(launch_.inputs[ir::RandomKey]),
                   (work.head * queries_ + some.first + i) * keys_, {1, keys, 0, 1},
                   drawn_.in(work.scratch) + i * pitch_);
      }
    }
    job.probabilities = {products(work, false)[done], pitch_};
    if (launch_.op == ir::Op::AttentionGrad)
      job.score_gradients = {products(work, true)[done], pitch_};
    if (launch_.outputs.size() > ir::kBiasGradient) {
      const Matrix place =
          rows_of_head(work.frame, launch_.outputs[ir::kBiasGradient], work.head, some);
      job.for_bias = {static_cast<float*>(const_cast<void*>(place.data)), place.block.row_stride};
      for (int64_t i = 0; i < some.count; ++i)
        std::fill(job.for_bias[i] + keys, job.for_bias[i] + keys_, 0.0F);
    }
    job.narrows = narrows_;
    job.prefetcher = &prefetcher;
    simd_.masked_softmax(job);
  }
}

Matrix MaskedSoftmax::result(const HeadWork& work, bool of_gradient, Range rows,
                             int64_t keys) const {
  Matrix matrix = Matrix::of_floats(products(work, of_gradient).first, rows.count, keys, pitch_);
  if (!narrows_) return matrix;
  matrix.dtype = DType::BFloat16;
  matrix.block.row_stride *= 2;
  return matrix;
}

}  // namespace onnxgrad::cpu
