// The sums are state, so that they stay on the device between programs.
#include "train/step/accumulator.hpp"

#include <cstring>

#include "graph/builders.hpp"
#include "train/optimizers/update.hpp"

namespace onnxgrad {

ir::Value times(ir::Value x, ir::Value factor) {
  return ir::widen(x) * ir::cast(factor, wide(x.dtype()));
}

ir::Value divisor_for(ir::Value weight) { return ir::select(ir::equal(weight, 0), 1, weight); }

ir::Value GradientPart::sum_for(size_t weight_index) const {
  return factor ? times(gradients[weight_index], factor) : gradients[weight_index];
}

void Accumulator::add(const std::string& key, const Tensor& like, ir::Value added) {
  Tensor& kept = sums[key];
  if (!kept.defined()) kept = zeros_like(like, wide(like.dtype()));
  const ir::Value state = added.graph().state(kept);
  added.graph().assign(state, state + ir::cast(added, state.dtype()));
}

void Accumulator::clear() {
  pending = 0;
  for (const auto& [key, tensor] : sums) std::memset(tensor.data(), 0, tensor.bytes());
}

}  // namespace onnxgrad
