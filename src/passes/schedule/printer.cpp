// Buffers are numbered as the schedule has them, and an expression's values as $0, $1 and so on.
#include "passes/schedule/printer.hpp"

#include "core/fail.hpp"
#include "graph/printer.hpp"

namespace onnxgrad::ir {
namespace {

std::string view_text(const View& view, const Schedule& schedule) {
  constexpr std::array kKinds{"temp", "input", "output", "constant", "state"};
  const bool is_known = view.buffer >= 0 && view.buffer < std::ssize(schedule.buffers);
  std::string text =
      view.buffer == kIotaBuffer
          ? "iota"
          : fmt::format("{}{}", is_known ? kKinds[schedule.buffers[view.buffer].kind] : "?",
                        view.buffer);
  if (view.offset != 0) text += fmt::format("{:+}", view.offset);
  text += fmt::format(" {} {} by {}", view.dtype, view.shape, view.strides);
  if (view.rounding != DType::Undefined) text += fmt::format(" as {}", view.rounding);
  for (const View& picks : view.picks) text += " at rows " + view_text(picks, schedule);
  return text;
}

std::string expression_text(const Expression& expression, std::string_view title,
                            const Schedule& schedule) {
  if (expression.code.empty()) return "";
  std::string text = fmt::format("  {} over {}:\n", title, expression.size);
  for (size_t index = 0; index < expression.code.size(); ++index) {
    const auto& [kind, dtype, op, operands] = expression.code[index];
    text += fmt::format("    ${} = ", index);
    if (kind == Instruction::Load) {
      text += "load " + view_text(expression.loads.at(operands[0]), schedule);
    } else if (kind == Instruction::Product) {
      text += "the kernel's result";
    } else {
      text += fmt::format("{}(${}): {}", info(op).name,
                          fmt::join(std::span(operands).first(info(op).operands), ", $"), dtype);
    }
    text += "\n";
  }
  for (const Store& store : expression.stores) {
    text += fmt::format("    {} ${} in {}\n", store.reduces() ? name_of(store.combiner) : "store",
                        store.value, view_text(store.view, schedule));
  }
  for (const OverflowCount& count : expression.overflow_counts) {
    text += fmt::format("    count |${}| >= {} in {}\n", count.value, count.limit,
                        view_text(count.view, schedule));
  }
  return text;
}

}  // namespace

std::string summary_of(const Launch& launch) {
  std::string text(name_of(launch.op));
  for (const View& input : launch.inputs) text += fmt::format(" {}", input.shape);
  if (launch.op == Op::Elementwise) text += fmt::format(" [{}]", launch.expression.size);
  const char* separator = " of ";
  constexpr int kMostNamed = 8;
  int operations = 0;
  const auto append = [&](std::string_view word) {
    if (++operations <= kMostNamed) text.append(std::exchange(separator, " ")).append(word);
  };
  for (const Expression* part : {&launch.prologue, &launch.expression}) {
    for (const Instruction& instruction : part->code) {
      if (instruction.kind == Instruction::Apply) append(info(instruction.op).name);
    }
    if (part == &launch.prologue) separator = " + ";
  }
  for (const Store& store : launch.expression.stores) {
    if (store.reduces()) append("Reduce");
  }
  if (!launch.expression.overflow_counts.empty()) append("Count");
  if (operations > kMostNamed) text += fmt::format(" and {} more", operations - kMostNamed);
  return text;
}

std::string to_string(const Launch& launch, const Schedule& schedule) {
  const std::string attributes = to_string(launch.attributes);
  std::string text =
      fmt::format("{}{}\n", name_of(launch.op), attributes.empty() ? "" : " {" + attributes + "}");
  text += expression_text(launch.prologue, "prologue", schedule);
  for (const View& view : launch.inputs) text += "  in " + view_text(view, schedule) + "\n";
  for (const View& view : launch.outputs) text += "  out " + view_text(view, schedule) + "\n";
  if (!launch.product.shape.empty())
    text += fmt::format("  result {} by {}\n", launch.product.shape, launch.product.strides);
  return text + expression_text(launch.expression,
                                launch.op == Op::Elementwise ? "loop" : "epilogue", schedule);
}

std::string to_string(const Schedule& schedule, const std::function<std::string(size_t)>& note) {
  std::string text;
  for (size_t index = 0; index < schedule.launches.size(); ++index) {
    const Launch& launch = schedule.launches[index];
    text += fmt::format("\n{}{}: {}{}", origin_comment(launch.phase, launch.origin), index,
                        to_string(launch, schedule), note ? note(index) : "");
  }
  return text;
}

}  // namespace onnxgrad::ir
