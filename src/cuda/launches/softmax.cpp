// Launches the softmax, log-softmax and cross-entropy kernels of kernels/03_rows.cuh, which work
// along the last axis.
#include "cuda/plan.hpp"

namespace onnxgrad::cuda {

void add_softmax(Plan& plan, const ir::Launch& launch) {
  const int64_t length = launch.inputs[0].shape.back(), rows = launch.inputs[0].size() / length;
  Source source;
  std::vector<std::string> arguments;
  for (const auto* views : {&launch.inputs, &launch.outputs}) {
    for (const View& view : *views) arguments.push_back(source.array(view));
  }
  for (const int64_t size : {rows, length}) arguments.push_back(source.number(size));
  source.line("{}({});",
              launch.op == ir::Op::CrossEntropy ? "cross_entropy"
              : launch.op == ir::Op::Softmax    ? "softmax<false>"
                                                : "softmax<true>",
              listed(arguments));
  plan.launch(source, grid_of_rows(rows, length));
}

}  // namespace onnxgrad::cuda
