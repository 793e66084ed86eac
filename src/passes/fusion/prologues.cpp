// One walk finds the producers that all their readers can take as a prologue. A second moves them.
#include "passes/fusion/prologues.hpp"

#include "graph/builders/elementwise.hpp"

namespace onnxgrad::ir {
namespace {

constexpr int64_t kMostMakingOperations = 8;

/// `latest` has, for each buffer, the last large launch that it depends on.
bool can_be_prologue(const Schedule& schedule, const Launch& launch, const std::vector<int>& latest,
                     const Target& target) {
  const Expression& code = launch.expression;
  if (launch.op != Op::Elementwise || code.size < target.min_prologue_size ||
      code.stores.size() != 1 || !code.overflow_counts.empty() ||
      std::ranges::count(code.code, Instruction::Apply, &Instruction::kind) >
          kMostMakingOperations) {
    return false;
  }
  const View& result = code.stores[0].view;
  if (code.stores[0].reduces() || !result.is_plain() || wide(result.dtype) != DType::Float32 ||
      is_compact(result.dtype) || schedule.buffers[result.buffer].kind != Buffer::Temporary) {
    return false;
  }
  const auto is_large = [](const View& view) { return !view.repeats() || !view.picks.empty(); };
  if (std::ranges::count_if(code.loads, is_large) != 1) return false;
  const View& operand = *std::ranges::find_if(code.loads, is_large);
  return operand.is_plain() && std::ranges::any_of(code.loads, [&](const View& view) {
           return latest[view.buffer] > latest[operand.buffer];
         });
}

/// For each buffer, the position of the launch that can move into its readers, or -1.
std::vector<int> find_prologues(const Schedule& schedule, const Target& target) {
  std::vector<int> makers(schedule.buffers.size(), -1), written = makers, latest = makers;
  for (int position = 0; position < std::ssize(schedule.launches); ++position) {
    const Launch& launch = schedule.launches[position];
    const bool is_small =
        launch.op == Op::Elementwise && launch.expression.size < target.min_prologue_size;
    int depends_on = is_small ? -1 : position;
    launch.each_read([&](const View& view) {
      depends_on = std::max(depends_on, latest[view.buffer]);
      int& maker = makers[view.buffer];
      if (maker < 0) return;
      const Expression& code = schedule.launches[maker].expression;
      const auto has_changed = [&](const View& load) { return written[load.buffer] > maker; };
      if (&view != launch.inputs.data() || view.size() != code.size || view.offset != 0 ||
          !target.takes_prologue(launch) || std::ranges::any_of(code.loads, has_changed)) {
        maker = -1;
      }
    });
    const bool qualifies = can_be_prologue(schedule, launch, latest, target);
    launch.each_write([&](const View& view) {
      makers[view.buffer] = qualifies && written[view.buffer] < 0 ? position : -1;
      written[view.buffer] = position;
      latest[view.buffer] = depends_on;
    });
  }
  return makers;
}

/// Redirects the store to the kernel, as float32. The value is first rounded to its stored type, so
/// that fusion does not change it.
Expression as_prologue(Expression code) {
  Store& store = code.stores[0];
  if (store.view.dtype != DType::Float32) {
    for (const DType dtype : {store.view.dtype, DType::Float32})
      store.value = code.add({Instruction::Apply, dtype, ScalarOp::Cast, {store.value, -1, -1}});
  }
  store.view.buffer = kIotaBuffer;
  store.view.dtype = DType::Float32;
  return code;
}

}  // namespace

void attach_prologues(Schedule& schedule, const Target& target) {
  const std::vector<int> makers = find_prologues(schedule, target);
  for (Launch& launch : schedule.launches) {
    if (launch.inputs.empty() || makers[launch.inputs[0].buffer] < 0) continue;
    const int maker = makers[std::exchange(launch.inputs[0].buffer, kIotaBuffer)];
    launch.prologue = as_prologue(schedule.launches[maker].expression);
  }
  std::erase_if(schedule.launches, [&](const Launch& launch) {
    return launch.expression.stores.size() == 1 &&
           makers[launch.expression.stores[0].view.buffer] >= 0;
  });
}

}  // namespace onnxgrad::ir
