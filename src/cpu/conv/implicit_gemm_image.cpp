// The implicit GEMM's forward pass and data gradient. A task keeps the weights of some filters
// packed as B[taps * channels, filters]. It packs one block of image rows at a time as A, and the
// microkernel sums over all taps in one call, finding each tap's rows through an offset table.
#include "cpu/conv/implicit_gemm.hpp"
#include "cpu/gemm/split_k.hpp"

namespace onnxgrad::cpu {
namespace {

constexpr int64_t kStep = 2 * Amx::kSide;
// Cache budgets in floats, for a packed block of the image, the packed weights, and a block of C.
constexpr int64_t kBlockSize = l2_floats(3, 16), kWeightsSize = l2_floats(3, 4),
                  kSumsSize = l2_floats(1, 64);

struct ImagePlan {
  ImagePlan(const ImplicitGemm& implicit, int workers)
      : tap_depth(round_up(implicit.channels, Amx::kDepth)),
        depth(tap_depth * std::ssize(implicit.taps)),
        pitch(implicit.microkernel.a_pitch(implicit.channels)) {
    const int64_t rows = implicit.image.rows(), filters = implicit.product->n;
    part_rows =
        round_up(ceil_div(rows, power_of_two_below(std::min<int64_t>(rows / 256, 64))), kStep);
    parts = ceil_div(rows, part_rows);
    block_rows =
        even_length(part_rows, std::max(kBlockSize / (implicit.planes * pitch), kStep), kStep);
    plane_size = (block_rows + implicit.halo()) * pitch;
    const int64_t widest =
        kStep * std::max<int64_t>(kWeightsSize / implicit.microkernel.b_size(depth, kStep), 1);
    const int64_t wanted = ceil_div(workers, parts * implicit.product->batches);
    columns = even_length(filters, std::min(widest, ceil_div(filters, wanted)), kStep);
    mc = std::min(round_up(ceil_div(kSumsSize, columns), kStep), block_rows);
  }

  // K for one tap, padded to whole AMX steps, and for all taps. Then the floats in one packed row,
  // and in one plane of a block with its halo.
  int64_t tap_depth, depth, pitch, plane_size;
  // A task is `part_rows` rows by `columns` filters. It packs `block_rows` rows at a time, and
  // multiplies `mc` at a time.
  int64_t parts, part_rows, block_rows, mc, columns;
};

struct Phase : ImagePlan {
  Phase(ImplicitGemm all, int workers) : ImagePlan(all, workers), implicit(std::move(all)) {
    for (const ImplicitGemm::TapRows& tap : implicit.taps) {
      for (int64_t k = 0; k < tap_depth; k += Amx::kDepth) {
        places.push_back(static_cast<int32_t>(tap.plane * plane_size + tap.shift * pitch +
                                              implicit.microkernel.packed_depth(k)));
      }
    }
  }

  ImplicitGemm implicit;
  std::vector<int32_t> places;  // The offset in packed A of each AMX step along K.
};

std::vector<Phase> planned(std::vector<ImplicitGemm> all, int workers) {
  std::vector<Phase> phases;
  phases.reserve(all.size());
  for (ImplicitGemm& implicit : all) phases.emplace_back(std::move(implicit), workers);
  return phases;
}

class ImplicitGemmImage : public Kernel {
 public:
  ImplicitGemmImage(const KernelSpec& spec, std::vector<ImplicitGemm> phases)
      : simd_(spec.simd),
        workers_(workers_for(
            static_cast<double>(phases[0].product->batches) * implicit_gemm_cycles(phases[0]),
            spec.workers)),
        phases_(planned(std::move(phases), workers_)),
        epilogue_(spec, *this, largest(phases_, [](const Phase& p) { return p.parts; })),
        rows_(worker_bytes,
              largest(phases_, [](const Phase& p) { return p.implicit.planes * p.plane_size; })),
        weights_(worker_bytes, largest(phases_,
                                       [](const Phase& p) {
                                         return p.implicit.microkernel.b_size(p.depth, p.columns);
                                       })),
        sums_(worker_bytes,
              largest(phases_, [](const Phase& p) { return p.mc * p.columns; }) + kMostLanes) {}

  void run(const Frame& frame) override {
    epilogue_.begin(frame);
    for (const Phase& phase : phases_) {
      const GemmOperands& product = *phase.implicit.product;
      const int64_t across = ceil_div(product.n, phase.columns);
      for (int worker = 0; worker < workers_; ++worker) *held_.in(frame.scratch_of(worker)) = -1;
      parallel_for(
          product.batches * across * phase.parts, workers_, [&](int64_t number, int worker) {
            const auto [weights_number, part] = divide(number, phase.parts);
            const Range columns = Range{0, product.n}.piece(weights_number % across, phase.columns);
            const ImageTask task{frame, phase, worker, weights_number / across, part, columns};
            if (std::exchange(*held_.in(frame.scratch_of(worker)), weights_number) !=
                weights_number)
              pack_weights(task);
            const Range rows = Range{0, phase.implicit.image.rows()}.piece(part, phase.part_rows);
            for (int64_t block = 0; block * phase.block_rows < rows.count; ++block)
              compute(task, rows.piece(block, phase.block_rows));
          });
    }
    epilogue_.finish(frame);
  }

 private:
  struct ImageTask {
    const Frame& frame;
    const Phase& phase;
    int worker;
    int64_t group, part;
    Range columns;

    std::byte* scratch() const { return frame.scratch_of(worker); }
  };

  void pack_weights(const ImageTask& task) const {
    const ImplicitGemm& implicit = task.phase.implicit;
    for (int64_t tap = 0; tap < std::ssize(implicit.taps); ++tap) {
      implicit.product->pack_b(task.frame, task.group, {tap * implicit.channels, implicit.channels},
                               task.columns, implicit.microkernel, tap * task.phase.tap_depth,
                               task.phase.depth, weights_.in(task.scratch()));
    }
  }

  void compute(const ImageTask& task, Range rows) const {
    const Phase& phase = task.phase;
    const ImplicitGemm& implicit = phase.implicit;
    float* const laid = rows_.in(task.scratch());
    for (int64_t plane = 0; plane < implicit.planes; ++plane) {
      implicit.image.pack(task.frame, task.group,
                          {rows.first, round_up(rows.count, Amx::kSide) + implicit.halo()},
                          {plane * implicit.channels, implicit.channels}, implicit.microkernel,
                          laid + plane * phase.plane_size, phase.pitch);
    }
    MicrokernelArgs job{};
    job.n = task.columns.count;
    job.k = phase.depth;
    job.a_row_stride = phase.pitch;
    job.a_places.depths = phase.places.data();
    job.c = sums_.in(task.scratch());
    job.ldc = simd_.padded(job.n);
    implicit.microkernel.set_b(weights_.in(task.scratch()), phase.depth, job);
    for (int64_t index = 0; index * phase.mc < rows.count; ++index) {
      const Range mc_block = rows.piece(index, phase.mc);
      job.m = round_up(mc_block.count, Amx::kSide);
      job.a = laid + (mc_block.first - rows.first) * phase.pitch;
      implicit.microkernel.multiply(job);
      emit(task, mc_block, job.c, job.ldc);
    }
  }

  /// Runs the epilogue on finished rows, and skips the idle ones.
  void emit(const ImageTask& task, Range rows, float* sums, int64_t pitch) const {
    const ImplicitGemm& implicit = task.phase.implicit;
    for (int64_t done = 0, count = 0; done < rows.count; done += count) {
      const Range positions = implicit.positions_from(rows.first + done);
      count = std::min(positions.count, rows.count - done);
      if (positions.first < 0) continue;
      emit_block(epilogue_, task.frame, task.worker,
                 {*implicit.product,
                  task.group,
                  {positions.first, count},
                  task.columns,
                  {sums + done * pitch, pitch}},
                 in_part(task.part));
    }
  }

  const Simd& simd_;
  int workers_;
  std::vector<Phase> phases_;
  ExpressionRunner epilogue_;
  Scratch<float> rows_, weights_, sums_;
  Scratch<int64_t> held_{worker_bytes, 1};  // Which block of the weights is in `weights_`.
};

}  // namespace

double implicit_gemm_cycles(const ImplicitGemm& implicit) {
  const ImagePlan plan(implicit, 1);
  const Microkernel& microkernel = implicit.microkernel;
  if (implicit.planes * plan.plane_size + microkernel.b_size(plan.depth, plan.columns) >
      2 * (kBlockSize + kWeightsSize))
    return std::numeric_limits<double>::infinity();
  const int64_t rows = round_up(implicit.image.rows(), Amx::kSide), filters = implicit.product->n;
  const int64_t laid = ceil_div(filters, plan.columns) * implicit.planes * plan.tap_depth *
                       (rows + ceil_div(rows, plan.block_rows) * implicit.halo());
  // `cycles` counts the packing of a whole im2col matrix. Replace that by the packing of the
  // planes.
  return microkernel.cycles({rows, filters, plan.depth}) +
         microkernel.packing_cycles() *
             (1.5 * static_cast<double>(laid) - static_cast<double>(rows * plan.depth));
}

std::unique_ptr<Kernel> implicit_gemm_kernel(const KernelSpec& spec,
                                             std::vector<ImplicitGemm> phases) {
  return std::make_unique<ImplicitGemmImage>(spec, std::move(phases));
}

}  // namespace onnxgrad::cpu
