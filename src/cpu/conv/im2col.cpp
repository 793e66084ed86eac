// The three ways to produce a block of the im2col matrix.
#include "cpu/conv/im2col.hpp"

#include <algorithm>

#include "core/convert.hpp"

namespace onnxgrad::cpu {

Im2col::Im2col(const Simd& simd, const ir::View& image,
               const std::array<AxisGeometry, 3>& geometries, int64_t groups, bool in_pairs)
    : axes(geometries),
      channels(image.shape.back() / groups / (in_pairs ? 2 : 1)),
      simd_(simd),
      image_(image),
      dtype_(in_pairs ? DType::Float32 : image.dtype),
      spacing_(channels * groups),
      stretch_positions_(std::min<int64_t>(axes[2].count, 48)),
      stretch_pitch_(stretch_under(stretch_positions_)) {
  // Decide whether `copy_shared_rows` applies. Window lines must be short, since a block may hold
  // only part of a long one, and all of it would still be copied.
  constexpr int64_t kWidestStep = 48, kLongestLine = 256, kMostColumns = 1 << 16;
  if (groups > 1 || rows() == 0 || channels * axes[2].stride > kWidestStep ||
      line_width() > kLongestLine || columns() > kMostColumns ||
      stretch_pitch_ >= stretch_positions_ * line_width()) {
    return;
  }
  for (int64_t line = 0; line * line_width() < columns(); ++line) {
    for (int64_t tap = 0; tap < axes[2].taps; ++tap) {
      const int64_t first = line * stretch_pitch_ + tap * axes[2].dilation * channels;
      for (int64_t i = 0; i < channels; ++i)
        column_places_.push_back(static_cast<int32_t>(first + i));
    }
  }
}

const void* Im2col::source_line(const void* data, const Position& at, int64_t line) const {
  const auto [deep, down] = line < axes[1].taps ? Division{0, line} : divide(line, axes[1].taps);
  const int64_t depth = axes[0].source(at.depth, deep), height = axes[1].source(at.height, down);
  if (depth < 0 || depth >= axes[0].source_size || height < 0 || height >= axes[1].source_size) {
    return nullptr;
  }
  const int64_t index = (at.sample * axes[0].source_size + depth) * axes[1].source_size + height;
  return advance(data, index * axes[2].source_size * spacing_, size_of(dtype_));
}

void Im2col::gather(const Frame& frame, int64_t group, Range rows, Range columns,
                    float* values) const {
  if (columns.count == 0) return;
  const int64_t first_line = divide(columns.first, line_width()).quotient;
  const void* data = advance(frame.at(image_), group * channels, size_of(dtype_));
  for (int64_t row = rows.first; row < rows.end();) {
    const Position at = position_of(row);
    const Range widths{at.width, std::min(axes[2].count - at.width, rows.end() - row)};
    for (int64_t line = first_line; line * line_width() < columns.end(); ++line) {
      const int64_t start = std::max(columns.first, line * line_width());
      const Range part{start - line * line_width(),
                       std::min(columns.end(), (line + 1) * line_width()) - start};
      gather_line(source_line(data, at, line), widths, part, values + start - columns.first,
                  columns.count);
    }
    row += widths.count;
    values += widths.count * columns.count;
  }
}

void Im2col::gather_line(const void* line, Range widths, Range part, float* values,
                         int64_t pitch) const {
  static constexpr float kZero = 0;
  const AxisGeometry& axis = axes[2];
  const bool taps_adjoin = axis.dilation == 1 && channels == spacing_;
  for (int64_t width = widths.first, count = 0; width < widths.end(); width += count) {
    count =
        (line != nullptr ? std::min(axis.next_change(width), widths.end()) : widths.end()) - width;
    const Range taps = line != nullptr ? axis.inside(width) : Range{0, 0};
    const int64_t low = std::clamp(taps.first * channels, part.first, part.end());
    const int64_t high = std::clamp(taps.end() * channels, low, part.end());
    float* target = values + (width - widths.first) * pitch - part.first;
    for (const Range gap : {Range{part.first, low - part.first}, Range{high, part.end() - high}}) {
      if (gap.count == 0) continue;
      simd_.load_block(DType::Float32, &kZero, {count, gap.count, 0, 0}, target + gap.first, pitch);
    }
    for (int64_t column = low, length = 0; column < high; column += length) {
      const int64_t tap = taps_adjoin ? 0 : divide(column, channels).quotient;
      length = (taps_adjoin ? high : std::min(high, (tap + 1) * channels)) - column;
      const int64_t offset = axis.source(width, tap) * spacing_ + column - tap * channels;
      simd_.load_block(dtype_, advance(line, offset, size_of(dtype_)),
                       {count, length, axis.stride * spacing_, 1}, target + column, pitch);
    }
  }
}

void Im2col::pack(const Frame& frame, int64_t group, Range rows, Range columns,
                  const Microkernel& microkernel, float* packed, int64_t pitch) const {
  constexpr int64_t kStaged = 128;
  const AxisGeometry& axis = axes[2];
  const auto [line, first] = divide(columns.first, line_width());
  const auto [first_tap, channel] = divide(first, channels);
  const int64_t last_tap = divide(first + columns.count - 1, channels).quotient;
  // For positions in [low, high), all of these taps fall inside the image, so they are packed
  // straight from it.
  const Range early = axis.exchanged().inside(first_tap), late = axis.exchanged().inside(last_tap);
  const int64_t low = early.first, high = late.end(),
                size = microkernel.packed_depth(columns.count);
  const void* data = advance(frame.at(image_), group * channels, size_of(dtype_));
  for (int64_t row = rows.first; row < rows.end();) {
    const Position at = position_of(row);
    const void* source = at.sample < image_.shape[0] ? source_line(data, at, line) : nullptr;
    const int64_t end = std::min(axis.count, at.width + rows.end() - row);
    for (int64_t width = at.width; width < end;) {
      int64_t count = 1;
      if (source != nullptr && width >= low && width < high) {
        count = std::min(high, end) - width;
        const int64_t offset = axis.source(width, first_tap) * spacing_ + channel;
        microkernel.pack_a({dtype_,
                            advance(source, offset, size_of(dtype_)),
                            {count, columns.count, axis.stride * spacing_, 1}},
                           packed, pitch);
      } else if (source == nullptr || first_tap == last_tap) {
        std::fill_n(packed, size, 0.0F);
      } else {
        for (int64_t index = 0; index * kStaged < columns.count; ++index) {
          alignas(kAlignment) float values[kStaged];
          const Range part = Range{first, columns.count}.piece(index, kStaged);
          gather_line(source, {width, 1}, part, values, kStaged);
          microkernel.pack_a(Matrix::of_floats(values, 1, part.count, kStaged),
                             packed + microkernel.packed_depth(index * kStaged), pitch);
        }
      }
      width += count;
      packed += count * pitch;
    }
    row += end - at.width;
  }
}

int64_t Im2col::stretch_under(int64_t positions) const {
  return (axes[2].source(positions - 1, axes[2].taps - 1) - axes[2].origin + 1) * channels;
}

int64_t Im2col::size_of_lines(int64_t rows, int64_t columns) const {
  const int64_t stretches = rows / axes[2].count + 2 +
                            (axes[2].count > stretch_positions_ ? rows / stretch_positions_ : 0);
  const int64_t lines = std::min(columns / line_width() + 2, axes[0].taps * axes[1].taps);
  return round_up(rows, kMostLanes) + stretches * lines * stretch_pitch_;
}

Panel Im2col::copy_shared_rows(const Frame& frame, Range rows, Range columns,
                               float* scratch) const {
  const AxisGeometry& axis = axes[2];
  const int64_t first_line = divide(columns.first, line_width()).quotient;
  const int64_t end_line = ceil_div(columns.end(), line_width());
  auto* const row_places = reinterpret_cast<int32_t*>(scratch);
  float* const start = scratch + round_up(rows.count, kMostLanes);
  float* values = start;
  for (int64_t done = 0, count = 0; done < rows.count; done += count) {
    const Position at = position_of(rows.first + done);
    count = std::min({axis.count - at.width, rows.count - done, stretch_positions_});
    const int64_t place = values - start - first_line * stretch_pitch_;
    for (int64_t i = 0; i < count; ++i)
      row_places[done + i] = static_cast<int32_t>(place + i * axis.stride * channels);
    const int64_t first = axis.source(at.width, 0) * channels, size = stretch_under(count);
    const int64_t low = std::clamp<int64_t>(-first, 0, size);
    const int64_t high = std::clamp(axis.source_size * channels - first, low, size);
    for (int64_t line = first_line; line < end_line; ++line, values += stretch_pitch_) {
      const void* source = low < high ? source_line(frame.at(image_), at, line) : nullptr;
      if (source == nullptr || high - low < size) std::fill_n(values, size, 0.0F);
      if (source == nullptr) continue;
      simd_.load_block(dtype_, advance(source, first + low, size_of(dtype_)), {1, high - low, 0, 1},
                       values + low, 0);
    }
  }
  return {Matrix::of_floats(start, rows.count, columns.count, 1),
          {row_places, column_places_.data() + columns.first}};
}

}  // namespace onnxgrad::cpu
