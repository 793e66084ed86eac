// Copies between views, with type conversion: a tiled transpose through shared memory where the
// contiguous axes differ, and else an elementwise expression.
#include "cuda/plan.hpp"

namespace onnxgrad::cuda {
namespace {

/// Returns false unless source and target are contiguous along different axes, each at least
/// kShortest long.
bool try_transpose(Plan& plan, const View& source, const View& target) {
  constexpr int64_t kSide = 32, kShortest = 16;
  const auto inner_axis = [](const View& view) {
    size_t axis = 0;
    while (axis < view.shape.size() && (view.strides[axis] != 1 || view.shape[axis] < kShortest))
      ++axis;
    return axis;
  };
  const size_t along = inner_axis(source), down = inner_axis(target);
  if (along == down || std::max(along, down) == source.shape.size() ||
      source.buffer == ir::kIotaBuffer)
    return false;
  const int64_t rows = source.shape[down], columns = source.shape[along];
  Source code;
  code.line("Index block = blockIdx.x;");
  code.line("const Index column = {}.split(block) * 32;", code.divisor(ceil_div(columns, kSide)));
  code.line("const Index row = {}.split(block) * 32;", code.divisor(ceil_div(rows, kSide)));
  std::vector<std::string> arguments;
  for (const auto& [view, other] : {std::pair(source, down), {target, along}}) {
    const std::string array = code.array(view);
    code.reaches(view.strides[other] * view.shape[other] + view.size());
    arguments.push_back(fmt::format(
        "{}.from({})", array, code.offset(sliced(sliced(view, down, 0, 1), along, 0, 1), "block")));
    arguments.push_back(code.number(view.strides[other]));
  }
  arguments.insert(arguments.end(), {"row", code.number(rows), "column", code.number(columns)});
  code.line("transpose({});", listed(arguments));
  plan.launch(code,
              {source.size() / rows / columns * ceil_div(rows, kSide) * ceil_div(columns, kSide), 1,
               kSide, kBlockThreads / kSide});
  return true;
}

}  // namespace

void add_copy(Plan& plan, const View& source, const View& target) {
  if (source == target || try_transpose(plan, source, target)) return;
  const Axes order = memory_order(target.shape, target.strides);
  ir::Expression copy{target.size(), {}, {}, {}, {}};
  int value = copy.load(ir::coalesced(source, order));
  if (source.rounding != DType::Undefined)
    value =
        copy.add({ir::Instruction::Apply, source.rounding, ir::ScalarOp::Cast, {value, -1, -1}});
  copy.stores.push_back({value, ir::coalesced(target, order)});
  add_expression(plan, copy);
}

}  // namespace onnxgrad::cuda
