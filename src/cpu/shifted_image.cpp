// A task keeps the weights of some filters packed, and takes blocks of rows past them.
#include "core/thread_pool.hpp"
#include "cpu/interpreter.hpp"
#include "cpu/shifts.hpp"

namespace onnxgrad::cpu {
namespace {

constexpr int64_t kStep = 2 * Amx::kSide;
// In floats, as suits the caches.
constexpr int64_t kBlockSize = 48 << 10, kWeightsSize = 192 << 10, kSumsSize = 4 << 10;

struct Plan {
  Plan(const Shifts& shifts, int workers)
      : tap_depth(round_up(shifts.channels, Amx::kDepth)),
        depth(tap_depth * std::ssize(shifts.taps)),
        pitch(shifts.multiplier.left_pitch(shifts.channels)) {
    const int64_t rows = shifts.image.rows(), filters = shifts.product->columns;
    part_rows =
        round_up(ceil_div(rows, power_of_two_below(std::min<int64_t>(rows / 256, 64))), kStep);
    parts = ceil_div(rows, part_rows);
    block_rows =
        even_length(part_rows, std::max(kBlockSize / (shifts.planes * pitch), kStep), kStep);
    plane_size = (block_rows + shifts.halo()) * pitch;
    const int64_t widest =
        kStep * std::max<int64_t>(kWeightsSize / shifts.multiplier.right_size(depth, kStep), 1);
    const int64_t wanted = ceil_div(workers, parts * shifts.product->batches);
    columns = even_length(filters, std::min(widest, ceil_div(filters, wanted)), kStep);
    strip_rows = std::min(round_up(ceil_div(kSumsSize, columns), kStep), block_rows);
  }

  int64_t tap_depth, depth, pitch, plane_size;
  int64_t parts, part_rows, block_rows, strip_rows, columns;
};

struct Phase : Plan {
  Phase(Shifts all, int workers) : Plan(all, workers), shifts(std::move(all)) {
    for (const Shifts::Tap& tap : shifts.taps) {
      for (int64_t k = 0; k < tap_depth; k += Amx::kDepth) {
        places.push_back(static_cast<int32_t>(tap.plane * plane_size + tap.shift * pitch +
                                              shifts.multiplier.packed_depth(k)));
      }
    }
  }

  Shifts shifts;
  std::vector<int32_t> places;  // Of each step of the depth.
};

std::vector<Phase> planned(std::vector<Shifts> all, int workers) {
  std::vector<Phase> phases;
  phases.reserve(all.size());
  for (Shifts& shifts : all) phases.emplace_back(std::move(shifts), workers);
  return phases;
}

class ShiftedImage : public Kernel {
 public:
  ShiftedImage(const Setting& setting, std::vector<Shifts> phases)
      : simd_(setting.simd),
        workers_(
            workers_for(static_cast<double>(phases[0].product->batches) * shifted_cycles(phases[0]),
                        setting.workers)),
        phases_(planned(std::move(phases), workers_)),
        sink_(setting, *this, largest(phases_, [](const Phase& p) { return p.parts; })),
        rows_(worker_bytes,
              largest(phases_, [](const Phase& p) { return p.shifts.planes * p.plane_size; })),
        weights_(worker_bytes, largest(phases_,
                                       [](const Phase& p) {
                                         return p.shifts.multiplier.right_size(p.depth, p.columns);
                                       })),
        sums_(worker_bytes, largest(phases_, [](const Phase& p) {
                              return p.strip_rows * p.columns;
                            }) + kMostLanes) {}

  void run(const Frame& frame) override {
    sink_.begin(frame);
    for (const Phase& phase : phases_) {
      const Operands& product = *phase.shifts.product;
      const int64_t across = ceil_div(product.columns, phase.columns);
      for (int worker = 0; worker < workers_; ++worker) *held_.in(frame.scratch_of(worker)) = -1;
      parallel_for(
          product.batches * across * phase.parts, workers_, [&](int64_t number, int worker) {
            const auto [share, part] = divide(number, phase.parts);
            const Range columns = Range{0, product.columns}.piece(share % across, phase.columns);
            const Task task{frame, phase, worker, share / across, part, columns};
            if (std::exchange(*held_.in(frame.scratch_of(worker)), share) != share)
              pack_weights(task);
            const Range rows = Range{0, phase.shifts.image.rows()}.piece(part, phase.part_rows);
            for (int64_t block = 0; block * phase.block_rows < rows.count; ++block)
              compute(task, rows.piece(block, phase.block_rows));
          });
    }
    sink_.finish(frame);
  }

 private:
  struct Task {
    const Frame& frame;
    const Phase& phase;
    int worker;
    int64_t group, part;
    Range columns;

    std::byte* scratch() const { return frame.scratch_of(worker); }
  };

  void pack_weights(const Task& task) const {
    const Shifts& shifts = task.phase.shifts;
    for (int64_t tap = 0; tap < std::ssize(shifts.taps); ++tap) {
      shifts.product->pack_right(task.frame, task.group, {tap * shifts.channels, shifts.channels},
                                 task.columns, shifts.multiplier, tap * task.phase.tap_depth,
                                 task.phase.depth, weights_.in(task.scratch()));
    }
  }

  void compute(const Task& task, Range rows) const {
    const Phase& phase = task.phase;
    const Shifts& shifts = phase.shifts;
    float* const laid = rows_.in(task.scratch());
    for (int64_t plane = 0; plane < shifts.planes; ++plane) {
      shifts.image.pack(task.frame, task.group,
                        {rows.first, round_up(rows.count, Amx::kSide) + shifts.halo()},
                        {plane * shifts.channels, shifts.channels}, shifts.multiplier,
                        laid + plane * phase.plane_size, phase.pitch);
    }
    Multiplication job{};
    job.columns = task.columns.count;
    job.depth = phase.depth;
    job.a_row_stride = phase.pitch;
    job.a_places.depths = phase.places.data();
    job.c = sums_.in(task.scratch());
    job.c_pitch = simd_.padded(job.columns);
    shifts.multiplier.set_right(weights_.in(task.scratch()), phase.depth, job);
    for (int64_t index = 0; index * phase.strip_rows < rows.count; ++index) {
      const Range strip = rows.piece(index, phase.strip_rows);
      job.rows = round_up(strip.count, Amx::kSide);
      job.a = laid + (strip.first - rows.first) * phase.pitch;
      shifts.multiplier.multiply(job);
      emit(task, strip, job.c, job.c_pitch);
    }
  }

  void emit(const Task& task, Range rows, float* sums, int64_t pitch) const {
    const Shifts& shifts = task.phase.shifts;
    for (int64_t done = 0, count = 0; done < rows.count; done += count) {
      const Range positions = shifts.positions_from(rows.first + done);
      count = std::min(positions.count, rows.count - done);
      if (positions.first < 0) continue;
      const Rows place = shifts.product->result(task.group, positions.first);
      count = std::min(count, place.count);
      sink_.take(task.frame, task.worker, task.part,
                 {place.index + task.columns.first, task.columns.count, count, place.pitch},
                 sums + done * pitch, pitch);
    }
  }

  const Simd& simd_;
  int workers_;
  std::vector<Phase> phases_;
  Interpreter sink_;
  Scratch<float> rows_, weights_, sums_;
  Scratch<int64_t> held_{worker_bytes, 1};  // Which share of the weights is packed.
};

}  // namespace

double shifted_cycles(const Shifts& shifts) {
  const Plan plan(shifts, 1);
  const Multiplier& multiplier = shifts.multiplier;
  if (shifts.planes * plan.plane_size + multiplier.right_size(plan.depth, plan.columns) >
      2 * (kBlockSize + kWeightsSize))
    return std::numeric_limits<double>::infinity();
  const int64_t rows = round_up(shifts.image.rows(), Amx::kSide), filters = shifts.product->columns;
  const int64_t laid = ceil_div(filters, plan.columns) * shifts.planes * plan.tap_depth *
                       (rows + ceil_div(rows, plan.block_rows) * shifts.halo());
  // The image is packed, and no matrix of patches.
  return multiplier.cycles({rows, filters, plan.depth}) +
         multiplier.packing_cycles() *
             (1.5 * static_cast<double>(laid) - static_cast<double>(rows * plan.depth));
}

std::unique_ptr<Kernel> shifted_kernel(const Setting& setting, std::vector<Shifts> phases) {
  return std::make_unique<ShiftedImage>(setting, std::move(phases));
}

}  // namespace onnxgrad::cpu
