// Softmax, its logarithm and cross-entropy.
#include "cuda/plan.hpp"

namespace onnxgrad::cuda {

void add_softmax(Plan& plan, const ir::Step& step) {
  const int64_t length = step.inputs[0].shape.back(), rows = step.inputs[0].size() / length;
  Source source;
  std::vector<std::string> arguments;
  for (const auto* views : {&step.inputs, &step.outputs}) {
    for (const View& view : *views) arguments.push_back(source.array(view));
  }
  for (const int64_t size : {rows, length}) arguments.push_back(source.number(size));
  source.line("{}({});",
              step.op == ir::Op::CrossEntropy ? "cross_entropy"
              : step.op == ir::Op::Softmax    ? "softmax<false>"
                                              : "softmax<true>",
              listed(arguments));
  plan.launch(source, grid_of_rows(rows, length));
}

}  // namespace onnxgrad::cuda
