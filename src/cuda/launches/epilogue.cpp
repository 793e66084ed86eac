// Unfused epilogues. Where a library computes a launch's result, the launch's expression runs as a
// second kernel that loads it from memory.
#include "cuda/plan.hpp"

namespace onnxgrad::cuda {

View result_buffer_for(const Plan& plan, const ir::Launch& launch) {
  const ir::Expression& expression = launch.expression;
  View home = launch.product;
  // The memory plan may let a store reuse the buffer of a load with the same layout. Writing the
  // result there would destroy that operand before the epilogue has read it.
  const bool may_overwrite = std::ranges::any_of(expression.loads, [&](const View& load) {
    return load.is_plain() && load.size() == home.size() &&
           size_of(load.dtype) == size_of(home.dtype);
  });
  // As on the CPU, a result that is not stored may exceed the range of float16.
  DType dtype = home.dtype == DType::Float16 ? DType::Float32 : home.dtype;
  for (const ir::Store& store : expression.stores) {
    if (store.reduces() || store.view.dtype != home.dtype ||
        expression.code[store.value].kind != ir::Instruction::Product)
      continue;
    dtype = home.dtype;
    if (plan.commits || may_overwrite || !store.view.is_plain()) continue;
    home.buffer = store.view.buffer;
    return home;
  }
  return dense_view(dtype, home.shape, memory_order(home.shape, home.strides));
}

void add_epilogue(Plan& plan, const ir::Launch& launch, const View& product) {
  ir::Expression expression = launch.expression;
  const View made =
      ir::coalesced(product, memory_order(launch.product.shape, launch.product.strides));
  for (ir::Instruction& instruction : expression.code) {
    if (instruction.kind != ir::Instruction::Product) continue;
    instruction.kind = ir::Instruction::Load;
    instruction.operands[0] = static_cast<int>(expression.loads.size());
  }
  expression.loads.push_back(made);
  // Drop the store that the library has already made.
  std::erase_if(expression.stores, [&](const ir::Store& store) { return store.view == made; });
  add_expression(plan, expression);
}

}  // namespace onnxgrad::cuda
