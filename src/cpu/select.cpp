// Which CPU kernel runs a launch, and why.
//
// kCandidates, at the end, lists every kernel. A candidate is out if it has an obstacle. Of those
// that are left, a specialised one, which has no cost model, wins outright. Else the lowest
// estimate of cycles does. Nothing is timed, and nothing depends on the threads or on the machine's
// caches, so all CPUs with one instruction set choose alike and give the same bits.
//
// To see the verdicts for a model, set ONNXGRAD_DUMP=folder and read the file that ends in
// "kernels.txt". Three kinds of convolution arrive in another form. graph/builders/dense.cpp builds
// a 1x1 one without stride, padding or groups as a MatMul, and a depthwise one with several filters
// for each channel as a plain depthwise one. passes/few_filters.cpp widens the window of one with
// up to 8 filters. The cycles compare the candidates for one launch only: they leave out idle SIMD
// lanes, which all share.
#include "cpu/select.hpp"

#include <bit>

#include "core/fail.hpp"
#include "cpu/conv/implicit_gemm.hpp"
#include "cpu/conv/winograd.hpp"
#include "cpu/gemm/small_m.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::Op;

/// A launch, with the plans that a candidate's obstacle, cost and kernel all need. Each is made
/// once.
class Problem {
 public:
  explicit Problem(const KernelSpec& given) : spec(given), launch(given.launch) {}

  const ir::Window& window() const { return std::get<ir::Window>(launch.attributes); }
  bool is_weight_gradient() const { return launch.op == Op::ConvWeightGrad; }
  /// Those of a MatMul, or of a convolution by im2col.
  Gemms& gemms() {
    if (gemms_.empty())
      gemms_ = (launch.op == Op::MatMul            ? matmul_gemms
                : launch.op == Op::QuantizedMatMul ? quantized_gemms
                                                   : im2col_gemms)(spec);
    return gemms_;
  }
  const Tiling& tiling() { return tiling_ ? *tiling_ : tiling_.emplace(launch); }
  ImplicitGemms& implicit() {
    return implicit_ ? *implicit_ : implicit_.emplace(implicit_gemms(spec));
  }

  const KernelSpec& spec;
  const ir::Launch& launch;

 private:
  Gemms gemms_;
  std::optional<Tiling> tiling_;
  std::optional<ImplicitGemms> implicit_;
};

/// Why a kernel cannot run a launch, or is known to lose. It is null if there is no such reason.
using Obstacle = const char*;

Obstacle transpose_obstacle(Problem& problem) {
  const auto& [size, loads, code, stores, overflow_counts] = problem.launch.expression;
  if (code.size() != 1 || loads.size() != 1 || stores.size() != 1 || !overflow_counts.empty() ||
      !stores[0].view.is_plain() || lane_of(loads[0].dtype) != DType::Float32)
    return "it is not a plain copy of floats";
  const ir::View& source = loads[0];
  const auto unit = std::ranges::find(source.strides, 1);
  if (source.strides.back() <= 1 || unit == source.strides.end()) return "it transposes nothing";
  const int64_t block = source.shape[unit - source.strides.begin()] * source.shape.back();
  return block < kSmallestBlock ? "its matrices are too small" : nullptr;
}

/// With few rows, packing B would take longer than multiplying by it.
Obstacle small_m_obstacle(Problem& problem) {
  const GemmOperands& gemm = *problem.gemms()[0];
  const ir::View& b = problem.launch.inputs[1];
  // The faster the packed microkernel, the sooner packing pays.
  const int64_t max_m = gemm.microkernel.form() == Microkernel::Bf16Dot ? 4
                        : gemm.microkernel.uses_amx()                   ? 8
                                                                        : 16;
  if (gemm.m > max_m) return "M is large enough to pay for packing B";
  if (problem.launch.prologue.size > 0) return "it takes no prologue";
  if (b.dtype != DType::Float32 && (is_float8(b.dtype) || b.rounding != DType::Undefined))
    return "it cannot read B's type in place";
  const int64_t ldb = b.strides.end()[-2];
  if (b.strides.back() != 1) {
    if (ldb != 1) return "neither rows nor columns of B are contiguous";
    // Each result is then a dot product, which ends in a sum over a vector's lanes.
    return gemm.k < 32 * gemm.m ? "K is too short for dot products" : nullptr;
  }
  if (gemm.n < 64) return "N is too narrow";
  // The blocked GEMM keeps its sums in registers, but reads memory in a worse order.
  const bool needs_no_packing =
      gemm.reads_in_place({b.dtype, nullptr, {gemm.k, gemm.n, ldb, 1}, b.rounding});
  return needs_no_packing && gemm.m > (gemm.k * gemm.n <= l2_floats() ? 2 : 8)
             ? "the blocked GEMM reads this B in place too"
             : nullptr;
}

Obstacle nibble_dots_obstacle(Problem& problem) {
  if (std::get<ir::Quantization>(problem.launch.attributes).is_backward)
    return "its codes do not lie along K";
  return problem.launch.product.shape[0] > 4 ? "M is large enough to pay for packing B" : nullptr;
}

Obstacle small_groups_obstacle(const ir::Launch& launch) {
  const auto& window = std::get<ir::Window>(launch.attributes);
  const int64_t channels = launch.inputs[0].shape.back(), group_size = channels / window.groups;
  // The weights of a large window crowd the cache, and groups of 16 make a fair GEMM.
  const int64_t max_size = element_count(window.kernel) > 25 ? 8 : 16;
  if (window.groups == 1) return "it has no groups";
  if (group_size > max_size || !std::has_single_bit<uint64_t>(group_size))
    return "its groups are large, or their size is no power of two";
  return launch.product.shape.back() != channels ? "it changes the number of channels" : nullptr;
}

Obstacle winograd_obstacle(Problem& problem) {
  const ir::Window& window = problem.window();
  if (window.direct) return "the direct algorithm was asked for";
  if (window.groups != 1) return "it has groups";
  for (int axis = 0; axis < window.rank(); ++axis) {
    if (window.strides[axis] > 1 && (window.dilations[axis] > 1 || axis + 2 < window.rank()))
      return "it has a stride together with a dilation, or along a third axis";
  }
  const auto is_bf16_amx = [](const auto& gemm) {
    return gemm->microkernel.form() == Microkernel::AmxBf16;
  };
  if (std::ranges::any_of(problem.gemms(), is_bf16_amx))
    return "its transforms need float32, and AMX multiplies bfloat16 faster than that saves";
  const Tiling& tiling = problem.tiling();
  if (tiling.planes() == 1) return "its window has a single tap for each stride";
  // Each 3x3 piece of a larger window adds all channels to K once more.
  const int64_t k = tiling.folds() * problem.launch.inputs[0].shape.back();
  const int64_t n = problem.launch.product.shape.back();
  const bool is_huge = k > 1024 || n > kMostPlanes * 512 * 512 / (tiling.planes() * k);
  return tiling.folds() > 1 && is_huge ? "its transformed weights would take too much memory"
                                       : nullptr;
}

Obstacle implicit_gemm_obstacle(Problem& problem) {
  if (problem.spec.simd.amx.multiply == nullptr) return "it needs AMX";
  if (problem.is_weight_gradient() && !has_bf16_operands(problem.launch))
    return "a float32 split into three bfloat16 cannot be shifted along K";
  return std::isinf(problem.implicit().cycles) ? "no block of it fits the cache" : nullptr;
}

// The costs of a convolution, in cycles of one core, for one group.

double fma_cycles(const Problem& problem, double multiplications) {
  return multiplications / Microkernel(problem.spec.simd).macs_per_cycle();
}

/// From AMX's own cycles to those of vector code. AMX lowers the clock. But vector code must widen
/// bfloat16 operands on these CPUs, which `fma_cycles` leaves out and which outweighs that.
double from_amx(const Problem& problem, double cycles) {
  return cycles * (has_bf16_operands(problem.launch) ? 0.72 : 1.1);
}

double im2col_cycles(Problem& problem) {
  double cycles = 0;
  for (const std::unique_ptr<GemmOperands>& gemm : problem.gemms()) {
    const Microkernel& microkernel = gemm->microkernel;
    const double gathered = static_cast<double>(gemm->m) * static_cast<double>(gemm->k);
    const auto n = static_cast<double>(gemm->n);
    if (microkernel.uses_amx()) {
      // In bfloat16, a weight's gradient must also transpose the pairs that it gathers.
      cycles += from_amx(
          problem,
          microkernel.cycles({gemm->m, gemm->n, gemm->k}) +
              gathered * (problem.is_weight_gradient() && microkernel.is_narrow() ? 1 : 0.25));
    } else {
      // Dot products of bfloat16 pairs take half the time, and gathering pairs as much as 8
      // columns.
      cycles += fma_cycles(problem, gathered * (microkernel.is_narrow() ? n / 2 + 8 : n));
    }
  }
  return cycles;
}

double winograd_cycles(Problem& problem) {
  const Tiling& tiling = problem.tiling();
  const int64_t channels = problem.launch.inputs[0].shape.back();
  const int64_t filters = problem.launch.product.shape.back();
  const auto weights =
      static_cast<double>(tiling.folds() * channels) * static_cast<double>(filters);
  // A transform costs about 12 multiplications for each element of a plane, in whole vectors, and
  // finding a tile's pixels as much as half a vector. The weights' costs twice that, since they
  // come from memory.
  const auto elements = [](int64_t count) {
    return static_cast<double>(round_up(count, kMostLanes) + 8);
  };
  const double per_tile =
      static_cast<double>(tiling.folds()) * elements(channels) + elements(filters);
  const double transforms =
      12 * tiling.planes() * (static_cast<double>(tiling.count()) * per_tile + 2 * weights);
  const double products = static_cast<double>(tiling.points()) * weights;
  return fma_cycles(problem, (products + transforms) * static_cast<double>(tiling.phases()));
}

double implicit_cycles(Problem& problem) { return from_amx(problem, problem.implicit().cycles); }

using Made = std::unique_ptr<Kernel>;

template <Made (*kMake)(const KernelSpec&)>
Made make(Problem& problem) {
  return kMake(problem.spec);
}
Made make_gemm(Problem& problem) { return gemm_kernel(problem.spec, std::move(problem.gemms())); }
Made make_small_m(Problem& problem) {
  return small_m_kernel(problem.spec, std::move(problem.gemms()[0]));
}
Made make_winograd(Problem& problem) {
  return (problem.is_weight_gradient() ? winograd_weight_kernel : winograd_kernel)(problem.spec);
}
Made make_implicit(Problem& problem) {
  std::vector<ImplicitGemm>& phases = problem.implicit().phases;
  return problem.is_weight_gradient()
             ? implicit_gemm_weight_kernel(problem.spec, std::move(phases[0]))
             : implicit_gemm_kernel(problem.spec, std::move(phases));
}

struct Candidate {
  std::string_view name;
  Op first, last;  // It serves these primitives, and those between them in graph/primitives.hpp.
  Made (*make)(Problem&);
  Obstacle (*obstacle)(Problem&) = nullptr;
  double (*cycles)(Problem&) = nullptr;
};

// For each primitive, the specialised kernels come first, and the last can run anything.
constexpr Candidate kCandidates[] = {
    {"transpose", Op::Elementwise, Op::Elementwise, make<transpose_kernel>, transpose_obstacle},
    {"expression", Op::Elementwise, Op::Elementwise, make<elementwise_kernel>},

    {"nibble-dots", Op::QuantizedMatMul, Op::QuantizedMatMul, make<nibble_dots_kernel>,
     nibble_dots_obstacle},
    {"small-m-gemm", Op::MatMul, Op::MatMul, make_small_m, small_m_obstacle},
    {"gemm", Op::QuantizedMatMul, Op::MatMul, make_gemm},

    {"depthwise", Op::Conv, Op::ConvWeightGrad, make<depthwise_kernel>,
     [](Problem& problem) { return small_groups_obstacle(problem.launch); }},
    {"winograd", Op::Conv, Op::ConvWeightGrad, make_winograd, winograd_obstacle, winograd_cycles},
    {"implicit-gemm", Op::Conv, Op::ConvWeightGrad, make_implicit, implicit_gemm_obstacle,
     implicit_cycles},
    {"im2col", Op::Conv, Op::ConvWeightGrad, make_gemm, nullptr, im2col_cycles},

    {"pool", Op::MaxPool, Op::SumPoolGrad, make<depthwise_kernel>},
    {"softmax", Op::Softmax, Op::CrossEntropy, make<softmax_kernel>},
    {"recurrence", Op::Recurrence, Op::RecurrenceGrad, make<recurrence_kernel>},
    {"attention", Op::Attention, Op::AttentionGrad, make<attention_kernel>},
    {"gather-scatter", Op::Gather, Op::Scatter, make<indexing_kernel>},
    {"host-call", Op::HostCall, Op::HostCall, make<host_call_kernel>},
};

}  // namespace

std::unique_ptr<Kernel> select_kernel(const KernelSpec& spec, std::string_view forced) {
  Problem problem(spec);
  const Candidate* best = nullptr;
  double lowest = INFINITY;
  std::vector<Kernel::Verdict> verdicts;
  for (const Candidate& candidate : kCandidates) {
    if (spec.launch.op < candidate.first || spec.launch.op > candidate.last) continue;
    if (const Obstacle obstacle =
            candidate.obstacle != nullptr ? candidate.obstacle(problem) : nullptr) {
      verdicts.push_back({candidate.name, obstacle});
      continue;
    }
    if (candidate.cycles == nullptr || candidate.name == forced) {
      best = &candidate;
      break;
    }
    const double cycles = candidate.cycles(problem);
    verdicts.push_back({candidate.name, cycles});
    if (cycles > lowest) continue;  // A tie goes to the more general kernel.
    lowest = cycles;
    best = &candidate;
  }
  if (best == nullptr)
    fail("internal error: the CPU has no kernel for {}", name_of(spec.launch.op));
  std::unique_ptr<Kernel> kernel = best->make(problem);
  kernel->name = best->name;
  kernel->verdicts = std::move(verdicts);
  return kernel;
}

bool takes_prologue(const ir::Launch& launch) {
  constexpr int64_t kMaxN = 192;  // With more, several tasks would compute the same rows of A.
  if (launch.op == Op::MatMul) {
    const ir::View& a = launch.inputs[0];
    return a.shape.size() == 2 && launch.product.shape[1] <= kMaxN &&
           a.rounding == DType::Undefined &&
           (a.strides == Strides{a.shape[1], 1} || a.strides == Strides{1, a.shape[0]});
  }
  return launch.op == Op::MaxPool || launch.op == Op::SumPool ||
         ((launch.op == Op::Conv || launch.op == Op::ConvWeightGrad) &&
          small_groups_obstacle(launch) == nullptr);
}

}  // namespace onnxgrad::cpu
