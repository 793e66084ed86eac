// Direct kernels for depthwise convolution, convolution in small groups, pooling, and their
// gradients. Images are channels-last, and vectors run across channels. The result is made one line
// (a row along the last spatial axis) at a time, in one of two ways:
//  - Depthwise convolution, and sum pooling as one with weights of 1, use row passes, which keep
//    several taps and positions in registers.
//  - Groups and max pooling use pixel runs: neighbouring positions with the same taps in bounds.
// A group of g channels is computed as g depthwise convolutions, or "pairings" (see Groups).
#include <algorithm>

#include "core/thread_pool.hpp"
#include "cpu/conv/geometry.hpp"
#include "cpu/expression/prologue.hpp"
#include "cpu/floats.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::Op;
using ir::View;

int64_t group_size(const ir::Launch& launch) {
  const int64_t groups = std::get<ir::Window>(launch.attributes).groups;
  return ir::is_matmul_or_conv(launch.op) ? launch.inputs[0].shape.back() / groups : 1;
}

class Depthwise : public Kernel {
 public:
  explicit Depthwise(const KernelSpec& spec)
      : simd_(spec.simd),
        launch_(spec.launch),
        source_(launch_.inputs[0]),
        filtered_(filtered_image_of(launch_)),
        geometry_(geometry_of(launch_)),
        channels_(source_.shape.back()),
        line_size_(geometry_.result[2] * channels_),
        groups_{group_size(launch_), element_count(geometry_.kernel)},
        weight_size_((ir::is_matmul_or_conv(launch_.op) ? groups_.taps * groups_.size : 1) *
                     channels_),
        packed_weight_size_(groups_.size > 1 ? groups_.taps * groups_.size * simd_.padded(channels_)
                                             : weight_size_),
        lines_{0, filtered_.size() / line_size_},
        part_lines_(ceil_div(lines_.count, most_parts())),
        parts_(ceil_div(lines_.count, part_lines_)),
        workers_(workers_for(
            static_cast<double>(filtered_.size() * groups_.taps * groups_.size) / 8, spec.workers)),
        prologue_(Prologue::of(spec, *this)),
        converts_(prologue_ || source_.dtype != DType::Float32),
        epilogue_(spec, *this, launch_.op == Op::ConvWeightGrad ? 1 : parts_) {
    const int64_t window_lines = geometry_.kernel[0] * geometry_.kernel[1];
    source_lines_ = {worker_bytes, window_lines};
    converted_ = {worker_bytes, converts_ ? window_lines * geometry_.source[2] * channels_ : 0};
    held_ = {worker_bytes, converts_ ? window_lines : 0};
    if (groups_.size == 1 && launch_.op != Op::MaxPool && launch_.op != Op::MaxPoolGrad)
      row_passes_ = geometry_.row_passes(channels_);
    for (const DepthwiseRow& pass : row_passes_) passed_size_ += pass.positions * channels_;
    taps_ = {worker_bytes, groups_.taps};
    line_ = {worker_bytes, line_size_ + kMostLanes};
    weights_ = {shared_bytes,
                packed_weight_size_ * (launch_.op == Op::ConvWeightGrad ? parts_ : 1) + kMostLanes};
    plain_ = groups_.size > 1 ? Scratch<float>(shared_bytes, weight_size_ + kMostLanes) : weights_;
  }

  void run(const Frame& frame) override {
    float* const weights = weights_.in(frame.shared_scratch);
    float* const plain = plain_.in(frame.shared_scratch);
    if (launch_.op == Op::Conv || launch_.op == Op::ConvDataGrad) {
      const View& weight = launch_.inputs[1];
      simd_.load_block(weight.dtype, frame.at(weight), {1, weight_size_, 0, 1}, plain, 0);
      simd_.round_run(plain, weight_size_, weight.rounding);
      each_paired_weight([&](int64_t given, int64_t held) { weights[held] = plain[given]; });
    } else if (launch_.op == Op::SumPool || launch_.op == Op::SumPoolGrad) {
      std::fill_n(weights, channels_, 1.0F);
    }
    if (prologue_) prologue_->begin(frame);
    epilogue_.begin(frame);
    parallel_for(parts_, workers_, [&](int64_t part, int worker) {
      if (launch_.op == Op::ConvWeightGrad)
        std::fill_n(weights + part * packed_weight_size_, packed_weight_size_, 0.0F);
      std::ranges::fill(held_lines(frame.scratch_of(worker)), -1);
      const Range lines = lines_.piece(part, part_lines_);
      for (int64_t line = lines.first; line < lines.end(); ++line)
        run_line(frame, worker, part, line);
    });
    if (launch_.op == Op::ConvWeightGrad) {
      parallel_for(1, 1, [&](int64_t part, int worker) {
        simd_.sum_floats(weights, weights + packed_weight_size_,
                         {parts_ - 1, packed_weight_size_, 0, 1});
        each_paired_weight([&](int64_t given, int64_t held) { plain[given] = weights[held]; });
        epilogue_.run(frame, worker, part, {0, weight_size_}, plain);
      });
    }
    epilogue_.finish(frame);
  }

 private:
  /// The most tasks to cut the lines into. With a weight gradient or a reduction, each task has
  /// partial totals of its own, and needs enough positions to pay for them.
  int64_t most_parts() const {
    const int64_t positions = filtered_.size() / channels_;
    const bool reduces = std::ranges::any_of(launch_.expression.stores, &ir::Store::reduces);
    const int64_t parts = launch_.op == Op::ConvWeightGrad ? positions / 96
                          : reduces                        ? positions / 48
                                                           : 64;
    return power_of_two_below(std::clamp<int64_t>(parts, 2, 64));
  }

  /// Calls `visit(given, held)` for each weight, with its index in the tensor and its index in the
  /// packed order of pairings. It does nothing for groups of one channel, which need no packing.
  template <class Visit>
  void each_paired_weight(const Visit& visit) const {
    const int64_t size = groups_.size, lanes = simd_.lanes, channels = channels_;
    for (int64_t first = 0; size > 1 && first < channels; first += lanes) {
      const int64_t end = std::min(first + lanes, channels);
      for (int64_t tap = 0; tap < groups_.taps; ++tap) {
        for (int64_t pairing = 0; pairing < size; ++pairing) {
          int64_t to_filter = pairing & (lanes - 1), to_channel = pairing - to_filter;
          if (launch_.op == Op::ConvDataGrad) std::swap(to_filter, to_channel);
          const int64_t held = groups_.place(lanes, first, tap, pairing) - first;
          for (int64_t i = first; i < end; ++i)
            visit((tap * size + ((i ^ to_channel) & (size - 1))) * channels + (i ^ to_filter),
                  held + i);
        }
      }
    }
  }

  /// The source lines that the window covers for result line `line`, as float32. Lines in the
  /// padding are left out.
  std::span<const SourceLine> find_sources(const Frame& frame, int worker, int64_t line) const {
    const auto locate = [&](size_t axis, int64_t position) {
      const auto [index, phase] = divide(position, geometry_.phases[axis][0].step);
      return std::pair<const AxisGeometry&, int64_t>(geometry_.phases[axis][phase], index);
    };
    const auto [plane, down] = divide(line, geometry_.result[1]);
    const auto [sample, deep] = divide(plane, geometry_.result[0]);
    const auto [planes, depth] = locate(0, deep);
    const auto [lines, height] = locate(1, down);
    const Range plane_taps = planes.inside(depth);
    const Range line_taps = lines.inside(height);
    const int64_t size = geometry_.source[2] * channels_;
    SourceLine* const found = source_lines_.in(frame.scratch_of(worker));
    size_t count = 0;
    for (int64_t i = plane_taps.first; i < plane_taps.end(); ++i) {
      const int64_t source_plane = sample * geometry_.source[0] + planes.source(depth, i);
      for (int64_t j = line_taps.first; j < line_taps.end(); ++j, ++count) {
        const int64_t offset =
            (source_plane * geometry_.source[1] + lines.source(height, j)) * size;
        found[count] = {nullptr, offset,
                        geometry_.tap_number(planes.window_tap(i), lines.window_tap(j), 0)};
      }
    }
    read_lines(frame, worker, {found, count});
    return {found, count};
  }

  /// For each slot of `converted_`, the offset of the source line that it holds, or -1.
  std::span<int64_t> held_lines(std::byte* scratch) const {
    const int64_t count = converts_ ? geometry_.kernel[0] * geometry_.kernel[1] : 0;
    return {held_.in(scratch), static_cast<size_t>(count)};
  }

  /// Points each of `lines` at float32 values. Lines that must be converted, or computed by the
  /// prologue, are cached in `converted_`, so that consecutive result lines share that work.
  void read_lines(const Frame& frame, int worker, std::span<SourceLine> lines) const {
    std::byte* const scratch = frame.scratch_of(worker);
    const int64_t size = geometry_.source[2] * channels_;
    const std::span<int64_t> held = held_lines(scratch);
    for (SourceLine& line : lines) {
      auto slot = std::find(held.begin(), held.end(), line.offset);
      const bool is_held = slot != held.end();
      if (!is_held) {
        slot = std::find_if(held.begin(), held.end(), [&](int64_t offset) {
          return std::ranges::find(lines, offset, &SourceLine::offset) == lines.end();
        });
      }
      if (slot != held.end()) *slot = line.offset;
      float* const copy = converted_.in(scratch) + (slot - held.begin()) * size;
      if (prologue_ && !is_held) prologue_->make(frame, worker, {line.offset, size}, copy);
      line.values = prologue_ || is_held
                        ? copy
                        : FloatRun(simd_, frame, source_, {line.offset, size}, copy).read();
    }
  }

  /// Queues what the epilogue needs for the line at `start` (for a weight gradient, the next line
  /// of the output's gradient), and the source lines that the next result line adds.
  void prefetch(const Frame& frame, std::span<const SourceLine> sources, int64_t start,
                Prefetcher& prefetcher) const {
    const auto add = [&](const View& view, int64_t first, int64_t count) {
      prefetcher.add(advance(frame.at(view), first, size_of(view.dtype)),
                     count * static_cast<int64_t>(size_of(view.dtype)));
    };
    launch_.op == Op::ConvWeightGrad ? add(filtered_, start + line_size_, line_size_)
                                     : epilogue_.prefetch({start, line_size_}, prefetcher);
    const int64_t size = geometry_.source[2] * channels_;
    if (!sources.empty()) {
      const Runs next{sources.back().offset + size, size * geometry_.phases[1][0].stride};
      prologue_ ? prologue_->prefetch(next, prefetcher) : add(source_, next.first, next.count);
    }
    prefetcher.spread_over(std::max(line_size_, passed_size_));
  }

  /// The work on one line of the result or, for a weight gradient, of the output's gradient.
  struct Line {
    std::span<const SourceLine> sources;
    int64_t start;
    const float* gradient;
    float *result, *weights;
    Prefetcher* prefetcher;
  };

  void run_line(const Frame& frame, int worker, int64_t part, int64_t index) const {
    std::byte* const scratch = frame.scratch_of(worker);
    const int64_t start = index * line_size_;
    const bool correlates = launch_.op == Op::ConvWeightGrad;
    float* const direct = correlates ? nullptr : epilogue_.direct_target(frame);
    float* const result = direct != nullptr ? direct + start : line_.in(scratch);
    Prefetcher prefetcher;
    const Line line{
        find_sources(frame, worker, index),
        start,
        correlates ? FloatRun(simd_, frame, filtered_, {start, line_size_}, result).read()
                   : nullptr,
        result,
        weights_.in(frame.shared_scratch) + (correlates ? part * packed_weight_size_ : 0),
        &prefetcher};
    prefetch(frame, line.sources, start, prefetcher);
    const DepthwiseLines job{line.sources, channels_,
                             ir::is_matmul_or_conv(launch_.op) ? channels_ : 0, &prefetcher};
    for (const DepthwiseRow& pass : row_passes_) {
      correlates ? simd_.depthwise_weight_gradient(job, pass, line.gradient, line.weights)
                 : simd_.depthwise(job, pass, line.weights, result);
    }
    if (row_passes_.empty()) run_pixel_runs(frame, line, taps_.in(scratch));
    if (!correlates && direct == nullptr)
      epilogue_.run(frame, worker, part, {start, line_size_}, result);
  }

  void run_pixel_runs(const Frame& frame, const Line& line, TapSource* taps) const {
    const uint8_t* winners =
        launch_.op == Op::MaxPoolGrad ? frame.at<uint8_t>(launch_.inputs[1]) : nullptr;
    for (const AxisGeometry& axis : geometry_.phases[2]) {
      for (int64_t position = 0; position < axis.count;) {
        const Range inside = axis.inside(position);
        PixelRun job{taps,
                     0,
                     axis.next_change(position) - position,
                     channels_,
                     axis.stride * channels_,
                     axis.step * channels_,
                     line.prefetcher};
        for (const SourceLine& source : line.sources) {
          for (int64_t tap = inside.first; tap < inside.end(); ++tap) {
            const int64_t offset = axis.source(position, tap) * channels_;
            taps[job.tap_count++] = {
                source.values + offset,
                winners != nullptr ? winners + source.offset + offset : nullptr,
                source.first_tap + axis.window_tap(tap)};
          }
        }
        const int64_t at = (axis.first + position * axis.step) * channels_;
        switch (launch_.op) {
          case Op::MaxPool:
            simd_.max_pool(job, line.result + at,
                           frame.at<uint8_t>(launch_.outputs[0]) + line.start + at);
            break;
          case Op::MaxPoolGrad: simd_.max_pool_gradient(job, line.result + at); break;
          case Op::ConvWeightGrad:
            simd_.grouped_weight_gradient(job, groups_, line.gradient + at, line.weights);
            break;
          default: simd_.grouped_conv(job, groups_, line.weights, line.result + at);
        }
        position += job.positions;
      }
    }
  }

  const Simd& simd_;
  const ir::Launch& launch_;
  const View& source_;
  const View& filtered_;
  ConvGeometry geometry_;
  int64_t channels_, line_size_;
  Groups groups_;
  int64_t weight_size_,
      packed_weight_size_;  // Floats in the tensor, and once packed into whole vectors.
  Range lines_;
  int64_t part_lines_, parts_;
  int workers_;
  std::unique_ptr<Prologue> prologue_;
  bool converts_;
  ExpressionRunner epilogue_;
  std::vector<DepthwiseRow> row_passes_;  // If empty, pixel runs are used.
  int64_t passed_size_ = 0;  // Elements that all row passes of a line visit, to pace prefetching.
  Scratch<SourceLine> source_lines_;
  Scratch<int64_t> held_;
  Scratch<TapSource> taps_;
  // `weights_` holds the packed weights or, for a weight gradient, one partial gradient per part.
  Scratch<float> converted_, line_, weights_;
  Scratch<float> plain_;  // The weights in the tensor's order.
};

}  // namespace

std::unique_ptr<Kernel> depthwise_kernel(const KernelSpec& spec) {
  return std::make_unique<Depthwise>(spec);
}

}  // namespace onnxgrad::cpu
