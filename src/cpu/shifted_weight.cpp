// A task keeps the sums of all taps for some channels and filters, and takes blocks of rows past
// them. The image's block is transposed once, and each tap reads it from another column on.
#include "core/convert.hpp"
#include "core/thread_pool.hpp"
#include "cpu/interpreter.hpp"
#include "cpu/shifts.hpp"

namespace onnxgrad::cpu {
namespace {

constexpr int64_t kStep = 2 * Amx::kSide;
constexpr int64_t kSumsSize = 160 << 10;  // In floats, as suits the second-level cache.

/// The gradient in the image's rows, with zeros in the idle ones.
std::array<AxisSweep, 3> in_rows_of(const Patches& image, const Sweep& sweep) {
  std::array<AxisSweep, 3> axes;
  for (size_t axis = 0; axis < axes.size(); ++axis)
    axes[axis] = {.count = image.axes[axis].count, .source_size = sweep.result[axis]};
  return axes;
}

struct Plan {
  Plan(const Shifts& shifts, int workers) {
    const Operands& product = *shifts.product;
    const int64_t rows = shifts.image.rows(), taps = std::ssize(shifts.taps);
    const int64_t results = product.batches * product.rows * product.columns;
    split_rows = round_up(
        ceil_div(rows,
                 power_of_two_below(std::min<int64_t>({rows / 1024, (1 << 20) / results, 32}))),
        Amx::kDepth);
    splits = ceil_div(rows, split_rows);
    block_rows = even_length(split_rows, 512, Amx::kDepth);
    // The expression gains from long rows, so the channels shrink sooner.
    for (int64_t tallest = 128, widest = 256;;
         (2 * tallest >= widest && tallest > kStep ? tallest : widest) /= 2) {
      channels =
          even_length(shifts.channels, tallest, shifts.channels > tallest ? kStep : Amx::kSide);
      filters = even_length(product.columns, widest, product.columns > widest ? kStep : Amx::kSide);
      down = ceil_div(shifts.channels, channels);
      across = ceil_div(product.columns, filters);
      shares = product.batches * down * across;
      size = taps * channels * filters;
      if (widest == kStep || (size <= kSumsSize && splits * shares >= 2 * workers - 1)) break;
    }
  }

  int64_t channels, filters, size;  // Of a share of the result.
  int64_t down, across, shares;
  int64_t splits, split_rows, block_rows;
};

class ShiftedWeight : public Kernel {
 public:
  ShiftedWeight(const Setting& setting, Shifts shifts)
      : simd_(setting.simd),
        workers_(workers_for(
            static_cast<double>(shifts.product->batches) * shifted_weight_cycles(shifts),
            setting.workers)),
        shifts_(std::move(shifts)),
        gradient_(simd_, setting.step.inputs[1], in_rows_of(shifts_.image, sweep_of(setting.step)),
                  shifts_.product->batches),
        plan_(shifts_, workers_),
        pitch_(shifts_.multiplier.left_pitch(plan_.block_rows + shifts_.halo())),
        sink_(setting, *this, std::ssize(shifts_.taps) * ceil_div(shifts_.channels, kStep)),
        laid_(worker_bytes,
              (plan_.block_rows + shifts_.halo()) *
                  shifts_.multiplier.packed_depth(std::max(plan_.channels, plan_.filters))),
        left_(worker_bytes, shifts_.planes * plan_.channels * pitch_),
        right_(worker_bytes, shifts_.multiplier.right_size(plan_.block_rows, plan_.filters)),
        sums_(plan_.splits > 1 ? shared_bytes : worker_bytes,
              plan_.size * (plan_.splits > 1 ? plan_.splits * plan_.shares : 1) + kMostLanes) {}

  void run(const Frame& frame) override {
    const int64_t taps = std::ssize(shifts_.taps), tap_size = plan_.channels * plan_.filters;
    sink_.begin(frame);
    parallel_for(plan_.splits * plan_.shares, workers_, [&](int64_t task, int worker) {
      const Share share = share_of(frame, worker, task % plan_.shares);
      float* const sums = plan_.splits > 1 ? sums_.in(frame.shared_scratch) + task * plan_.size
                                           : sums_.in(frame.scratch_of(worker));
      const Range rows = Range{0, gradient_.rows()}.piece(task / plan_.shares, plan_.split_rows);
      for (int64_t block = 0; block * plan_.block_rows < rows.count; ++block)
        compute(share, rows.piece(block, plan_.block_rows), block > 0, sums);
      for (int64_t tap = 0; plan_.splits == 1 && tap < taps; ++tap)
        emit(share, tap, sums + tap * tap_size);
    });
    parallel_for(
        plan_.splits > 1 ? plan_.shares * taps : 0, workers_, [&](int64_t task, int worker) {
          float* const sums = sums_.in(frame.shared_scratch) + task * tap_size;
          for (int64_t split = 1; split < plan_.splits; ++split)
            simd_.sum_floats(sums, sums + split * plan_.shares * plan_.size, {1, tap_size, 0, 1});
          emit(share_of(frame, worker, task / taps), task % taps, sums);
        });
    sink_.finish(frame);
  }

 private:
  struct Share {
    const Frame& frame;
    int worker;
    int64_t group;
    Range channels, filters;
  };

  Share share_of(const Frame& frame, int worker, int64_t number) const {
    const auto [line, across] = divide(number, plan_.across);
    return {frame, worker, line / plan_.down,
            Range{0, shifts_.channels}.piece(line % plan_.down, plan_.channels),
            Range{0, shifts_.product->columns}.piece(across, plan_.filters)};
  }

  Matrix lay(const Share& share, const Patches& patches, Range rows, Range columns) const {
    float* const laid = laid_.in(share.frame.scratch_of(share.worker));
    const int64_t pitch = shifts_.multiplier.packed_depth(columns.count);
    patches.pack(share.frame, share.group, rows, columns, shifts_.multiplier, laid, pitch);
    return {DType::BFloat16, laid, {rows.count, columns.count, 2 * pitch, 1}};
  }

  void compute(const Share& share, Range rows, bool accumulate, float* sums) const {
    std::byte* const scratch = share.frame.scratch_of(share.worker);
    const int64_t plane_size = plan_.channels * pitch_;
    const Range reached{rows.first, round_up(rows.count, Amx::kDepth) + shifts_.halo()};
    for (int64_t plane = 0; plane < shifts_.planes; ++plane) {
      const Range columns{plane * shifts_.channels + share.channels.first, share.channels.count};
      shifts_.multiplier.pack_left(lay(share, shifts_.image, reached, columns).transposed(),
                                   left_.in(scratch) + plane * plane_size, pitch_);
    }
    shifts_.multiplier.pack_right(lay(share, gradient_, rows, share.filters), 0, rows.count,
                                  right_.in(scratch));
    Multiplication job{};
    job.columns = share.filters.count;
    job.depth = rows.count;
    job.a_row_stride = pitch_;
    job.c_pitch = plan_.filters;
    job.accumulate = accumulate;
    shifts_.multiplier.set_right(right_.in(scratch), rows.count, job);
    for (int64_t first = 0; first < share.channels.count; first += kStep) {
      job.rows = round_up(std::min(share.channels.count - first, kStep), Amx::kSide);
      job.c = sums + first * plan_.filters;
      for (const Shifts::Tap& tap : shifts_.taps) {
        const float* const start = left_.in(scratch) + tap.plane * plane_size + first * pitch_;
        job.a = static_cast<const float*>(advance(start, tap.shift, size_of(DType::BFloat16)));
        shifts_.multiplier.multiply(job);
        job.c += plan_.channels * plan_.filters;
      }
    }
  }

  void emit(const Share& share, int64_t tap, float* sums) const {
    const int64_t first = tap * shifts_.channels + share.channels.first;
    for (int64_t done = 0, count = 0; done < share.channels.count; done += count) {
      const Rows place = shifts_.product->result(share.group, first + done);
      // Whatever the shares, a part is one step of a tap's channels.
      const auto [step, rest] = divide(share.channels.first + done, kStep);
      count = std::min({place.count, share.channels.count - done, kStep - rest});
      sink_.take(share.frame, share.worker, step * std::ssize(shifts_.taps) + tap,
                 {place.index + share.filters.first, share.filters.count, count, place.pitch},
                 sums + done * plan_.filters, plan_.filters);
    }
  }

  const Simd& simd_;
  int workers_;
  Shifts shifts_;
  Patches gradient_;
  Plan plan_;
  int64_t pitch_;  // Of the transposed block.
  Interpreter sink_;
  Scratch<float> laid_, left_, right_, sums_;
};

}  // namespace

double shifted_weight_cycles(const Shifts& shifts) {
  const Plan plan(shifts, 1);
  const int64_t laid =
      shifts.planes * round_up(plan.channels, Amx::kDepth) * (plan.block_rows + shifts.halo());
  if (plan.size + laid / 2 > 3 * kSumsSize) return std::numeric_limits<double>::infinity();
  const double block =
      static_cast<double>(plan.block_rows * plan.size) / shifts.multiplier.products_per_cycle() +
      0.65 * static_cast<double>(laid) + 0.4 * static_cast<double>(plan.block_rows * plan.filters) +
      0.3 * static_cast<double>(plan.size);
  const int64_t blocks = plan.down * plan.across * ceil_div(shifts.image.rows(), plan.block_rows);
  // The expression is slower on parts of rows.
  const int64_t scattered = plan.across > 1 ? shifts.product->rows * shifts.product->columns : 0;
  return static_cast<double>(blocks) * block + 0.5 * static_cast<double>(scattered) + 1000;
}

std::unique_ptr<Kernel> shifted_weight_kernel(const Setting& setting, Shifts shifts) {
  return std::make_unique<ShiftedWeight>(setting, std::move(shifts));
}

}  // namespace onnxgrad::cpu
