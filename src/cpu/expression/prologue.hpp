// A prologue is an expression that is fused into a kernel's first input. The kernel computes each
// piece of that input when it needs it, so the whole tensor is never stored.
#pragma once

#include "cpu/expression/runner.hpp"

namespace onnxgrad::cpu {

class Prologue {
 public:
  /// Null if the launch has no prologue.
  static std::unique_ptr<Prologue> of(const KernelSpec& spec, Kernel& owner) {
    if (spec.launch.prologue.size == 0) return nullptr;
    return std::make_unique<Prologue>(spec, owner);
  }

  Prologue(const KernelSpec& spec, Kernel& owner)
      : launch_(launch_for(spec.launch.prologue)),
        runner_({launch_, spec.simd, spec.workers}, owner, 1) {}

  void begin(const Frame& frame) { runner_.begin(frame); }
  /// Computes `elements` of the input, and writes them contiguously to `values`.
  void make(const Frame& frame, int worker, const Runs& elements, float* values) const {
    runner_.run(frame, worker, 0, elements, values);
  }
  void prefetch(const Runs& elements, Prefetcher& prefetcher) const {
    runner_.prefetch(elements, prefetcher);
  }

 private:
  static ir::Launch launch_for(const ir::Expression& expression) {
    ir::Launch launch;
    launch.expression = expression;
    return launch;
  }

  ir::Launch launch_;
  ExpressionRunner runner_;
};

}  // namespace onnxgrad::cpu
