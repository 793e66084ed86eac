// Buffers are numbered as the schedule has them, and an expression's values as $0, $1 and so on.
#include "transforms/print_schedule.hpp"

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
  for (const Tally& count : expression.tallies) {
    text += fmt::format("    count |${}| >= {} in {}\n", count.value, count.limit,
                        view_text(count.view, schedule));
  }
  return text;
}

}  // namespace

std::string summary_of(const Step& step) {
  std::string text(name_of(step.op));
  for (const View& input : step.inputs) text += fmt::format(" {}", input.shape);
  if (step.op == Op::Elementwise) text += fmt::format(" [{}]", step.expression.size);
  const char* separator = " of ";
  const auto append = [&](std::string_view word) {
    text.append(std::exchange(separator, " ")).append(word);
  };
  for (const Expression* part : {&step.prologue, &step.expression}) {
    for (const Instruction& instruction : part->code) {
      if (instruction.kind == Instruction::Apply) append(info(instruction.op).name);
    }
    if (part == &step.prologue) separator = " + ";
  }
  for (const Store& store : step.expression.stores) {
    if (store.reduces()) append("Reduce");
  }
  if (!step.expression.tallies.empty()) append("Count");
  return text;
}

std::string to_string(const Step& step, const Schedule& schedule) {
  const std::string attributes = to_string(step.attributes);
  std::string text =
      fmt::format("{}{}\n", name_of(step.op), attributes.empty() ? "" : " {" + attributes + "}");
  text += expression_text(step.prologue, "prologue", schedule);
  for (const View& view : step.inputs) text += "  in " + view_text(view, schedule) + "\n";
  for (const View& view : step.outputs) text += "  out " + view_text(view, schedule) + "\n";
  if (!step.product.shape.empty())
    text += fmt::format("  result {} by {}\n", step.product.shape, step.product.strides);
  return text + expression_text(step.expression, step.op == Op::Elementwise ? "loop" : "epilogue",
                                schedule);
}

std::string to_string(const Schedule& schedule, const std::function<std::string(size_t)>& note) {
  std::string text;
  for (size_t index = 0; index < schedule.steps.size(); ++index) {
    const Step& step = schedule.steps[index];
    text += fmt::format("\n{}{}: {}{}", origin_comment(step.phase, step.origin), index,
                        to_string(step, schedule), note ? note(index) : "");
  }
  return text;
}

}  // namespace onnxgrad::ir
