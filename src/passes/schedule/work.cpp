// The counts follow from shapes alone, whichever kernel runs.
#include "passes/schedule/work.hpp"

#include "graph/builders/attention.hpp"

namespace onnxgrad::ir {

double flops_of(const Launch& launch) {
  const auto each_of = [](const View& view, int64_t terms) {
    return 2 * static_cast<double>(view.size()) * static_cast<double>(terms);
  };
  const auto per_filter = [](const View& weight) { return weight.size() / weight.shape.back(); };
  const std::vector<View>& x = launch.inputs;
  switch (launch.op) {
    case Op::QuantizedMatMul:
    case Op::MatMul: return each_of(launch.product, x[0].shape.back());
    case Op::Conv: return each_of(launch.product, per_filter(x[1]));
    case Op::ConvDataGrad: return each_of(x[0], per_filter(x[1]));
    case Op::ConvWeightGrad: return each_of(x[1], per_filter(launch.product));
    case Op::Recurrence:
    case Op::RecurrenceGrad: return each_of(x[1], x[0].shape[0] * x[0].shape[1]);
    case Op::Attention: return each_of(x[Bias], x[Key].shape.back() + x[ValueHeads].shape.back());
    case Op::AttentionGrad:
      return 2 * each_of(x[Bias], x[Key].shape.back() + x[ValueHeads].shape.back());
    default: return 0;
  }
}

double bytes_of(const Launch& launch) {
  double total = 0;
  const auto add = [&](const View& view) {
    if (view.buffer != kIotaBuffer)
      total += static_cast<double>(view.distinct_size() * size_of(view.dtype));
  };
  // Gather and Scatter touch only the indexed rows, and not the whole table.
  if (launch.op == Op::Gather || launch.op == Op::Scatter) {
    add(launch.op == Op::Gather ? launch.outputs[0] : launch.inputs[1]);
    return 2 * total;
  }
  launch.each_read(add);
  launch.each_write(add);
  return total;
}

}  // namespace onnxgrad::ir
