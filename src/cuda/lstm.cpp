// The LSTM recurrence in both directions: one kernel if its matrix fits into a block, and else a
// product and an expression at each time.
#include "cuda/plan.hpp"

namespace onnxgrad::cuda {
namespace {

/// An expression over [batch, size], in float32.
class Cell {
 public:
  enum Gate : uint8_t { Input, Output, Forget, Candidate };

  explicit Cell(const View& like) : size_(like.shape[1]) { expression.size = like.size(); }

  int load(const View& view) { return expression.load(flattened(view)); }
  int load(const View& gates, Gate gate) { return load(sliced(gates, 1, gate * size_, size_)); }
  int store(const View& view, int value) {
    expression.stores.push_back({value, flattened(view)});
    return value;
  }
  int store(const View& gates, Gate gate, int value) {
    return store(sliced(gates, 1, gate * size_, size_), value);
  }
  int operator()(ir::ScalarOp op, int a, int b = -1) {
    return expression.add({ir::Instruction::Apply, DType::Float32, op, {a, b, -1}});
  }

  ir::Expression expression;

 private:
  int64_t size_;
};

void add_lstm_forward(Plan& plan, const ir::Step& step) {
  using enum ir::ScalarOp;
  const View &given = step.inputs[0], recurrence = transposed(step.inputs[1]);
  const View recurrent = plan.scratch(dense_view(DType::Float32, entry_of(given, 0).shape));
  View hidden = step.inputs[2], memory = step.inputs[3];
  for (int64_t time = 0; time < given.shape[0]; ++time) {
    add_product_into(plan, hidden, recurrence, recurrent);
    Cell cell(hidden);
    std::array<int, 4> gates;
    for (const Cell::Gate gate : {Cell::Input, Cell::Output, Cell::Forget, Cell::Candidate}) {
      const int own = cell.load(entry_of(given, time), gate);
      const int total = cell(Add, own, cell.load(recurrent, gate));
      gates[gate] = cell.store(entry_of(step.outputs[3], time), gate,
                               cell(gate == Cell::Candidate ? Tanh : Sigmoid, total));
    }
    const int kept = cell(Mul, gates[Cell::Forget], cell.load(memory));
    const int state = cell(Add, kept, cell(Mul, gates[Cell::Input], gates[Cell::Candidate]));
    cell.store(memory = entry_of(step.outputs[2], time), state);
    cell.store(hidden = entry_of(step.outputs[0], time),
               cell(Mul, gates[Cell::Output], cell(Tanh, state)));
    add_expression(plan, cell.expression);
  }
  add_copy(plan, memory, step.outputs[1]);
}

void add_lstm_backward(Plan& plan, const ir::Step& step) {
  using enum ir::ScalarOp;
  const View &recurrent = step.outputs[1], &carried = step.outputs[2];
  const int64_t last = step.inputs[0].shape[0] - 1;
  for (int64_t time = last; time >= 0; --time) {
    const View result = entry_of(step.outputs[0], time);
    Cell cell(carried);
    std::array<int, 4> gates;
    for (const Cell::Gate gate : {Cell::Input, Cell::Output, Cell::Forget, Cell::Candidate})
      gates[gate] = cell.load(entry_of(step.inputs[0], time), gate);
    // The gradient before a tanh or a sigmoid that gave `value`.
    const auto through = [&](bool is_tanh, int value, int gradient) {
      const int once = cell(Mul, gradient, value);
      return cell(Sub, is_tanh ? gradient : once, cell(Mul, once, value));
    };
    const auto give = [&](Cell::Gate gate, int a, int b) {
      cell.store(result, gate, through(gate == Cell::Candidate, gates[gate], cell(Mul, a, b)));
    };
    const int squashed = cell(Tanh, cell.load(entry_of(step.inputs[2], time)));
    int hidden = cell.load(entry_of(step.inputs[4], time));
    if (time < last) hidden = cell(Add, hidden, cell.load(recurrent));
    const int later = cell.load(time < last ? carried : step.inputs[5]);
    const int state =
        cell(Add, later, through(true, squashed, cell(Mul, hidden, gates[Cell::Output])));
    give(Cell::Input, state, gates[Cell::Candidate]);
    give(Cell::Output, hidden, squashed);
    give(Cell::Forget, state,
         cell.load(time > 0 ? entry_of(step.inputs[2], time - 1) : step.inputs[3]));
    give(Cell::Candidate, state, gates[Cell::Input]);
    cell.store(carried, cell(Mul, state, gates[Cell::Forget]));
    add_expression(plan, cell.expression);
    add_product_into(plan, result, step.inputs[1], recurrent);
  }
}

bool try_resident_lstm(Plan& plan, const ir::Step& step) {
  constexpr int64_t kSmallest = 16, kLargest = 128, kHeldGroups = 11, kFour = 4 * sizeof(float);
  const Shape& shape = step.inputs[0].shape;
  const int64_t size = step.inputs[1].shape[1];
  if (size > kLargest || grain_of(size, {step.inputs[1]}) % 4 != 0) return false;
  const int64_t padded = std::max(threads_for(size), kSmallest);
  const int64_t rows = shape[1] > plan.context.gpu->processors() ? 2 : 1;
  Source source;
  std::vector<std::string> sizes, arguments;
  for (const int64_t number : {shape[0], shape[1], size}) sizes.push_back(source.number(number));
  for (const auto* views : {&step.inputs, &step.outputs}) {
    for (const View& view : *views) arguments.push_back(source.array(view));
  }
  source.line("{}<{}, {}>({{{}}}, {});", step.op == ir::Op::Lstm ? "lstm" : "lstm_gradient", padded,
              rows, listed(sizes), listed(arguments));
  const int64_t unheld = std::max<int64_t>(padded / 8 - kHeldGroups, 0);
  plan.launch(source, {ceil_div(shape[1], rows), 1, 2 * padded, 1,
                       kFour * 2 * padded * (rows + 4 * unheld + 1)});
  return true;
}

}  // namespace

void add_lstm(Plan& plan, const ir::Step& step) {
  if (try_resident_lstm(plan, step)) return;
  step.op == ir::Op::Lstm ? add_lstm_forward(plan, step) : add_lstm_backward(plan, step);
}

}  // namespace onnxgrad::cuda
