// Making pieces of a kernel's first input, in place of reading them.
#pragma once

#include "cpu/interpreter.hpp"

namespace onnxgrad::cpu {

class Prologue {
 public:
  /// Null if the step has none.
  static std::unique_ptr<Prologue> of(const Setting& setting, Kernel& owner) {
    if (setting.step.prologue.size == 0) return nullptr;
    return std::make_unique<Prologue>(setting, owner);
  }

  Prologue(const Setting& setting, Kernel& owner)
      : step_(step_for(setting.step.prologue)),
        interpreter_({step_, setting.simd, setting.workers}, owner, 1) {}

  void begin(const Frame& frame) { interpreter_.begin(frame); }
  /// Writes those elements without gaps.
  void make(const Frame& frame, int worker, const Runs& elements, float* values) const {
    interpreter_.run(frame, worker, 0, elements, values);
  }
  void announce(const Runs& elements, Ahead& ahead) const {
    interpreter_.announce(elements, ahead);
  }

 private:
  static ir::Step step_for(const ir::Expression& expression) {
    ir::Step step;
    step.expression = expression;
    return step;
  }

  ir::Step step_;
  Interpreter interpreter_;
};

}  // namespace onnxgrad::cpu
