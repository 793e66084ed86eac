// The forward and backward passes of LSTM and GRU. An LSTM whose recurrent weights fit in one
// thread block runs as a persistent kernel (kernels/09_lstm.cuh). Otherwise each time step is a
// GEMM and an elementwise kernel.
#include "cuda/plan.hpp"

namespace onnxgrad::cuda {
namespace {

/// Builds the gate arithmetic of one time step, as a float32 expression over [batch, hidden size].
/// Each int is the number of an instruction in it.
class Cell {
 public:
  using Gates = std::array<int, 4>;
  using enum ir::gate::OfLstm;
  using enum ir::gate::OfGru;
  struct States {
    int hidden, cell;
  };

  Cell(const ir::Launch& launch, const View& like)
      : is_lstm_(std::get<ir::CellKind>(launch.attributes) == ir::CellKind::Lstm),
        size_(like.shape[1]) {
    expression.size = like.size();
  }

  int load(const View& view) { return expression.load(flattened(view)); }
  int load(const View& gates, int gate) { return load(sliced(gates, 1, gate * size_, size_)); }
  Gates load_gates(const View& all) {
    return {load(all, 0), load(all, 1), load(all, 2), load(all, 3)};
  }
  void store(const View& view, int value) { expression.stores.push_back({value, flattened(view)}); }
  void store(const View& all, const Gates& gates) {
    for (int i = 0; i < 4; ++i) store(sliced(all, 1, i * size_, size_), gates[i]);
  }
  int apply(ir::ScalarOp op, int a, int b = -1) {
    return expression.add({ir::Instruction::Apply, DType::Float32, op, {a, b, -1}});
  }

  /// Activates `gates`, and returns the new states.
  States forward(Gates& gates, int previous) {
    using enum ir::ScalarOp;
    for (int i = is_lstm_ ? 0 : 1; i < Candidate; ++i) gates[i] = apply(Sigmoid, gates[i]);
    int& candidate = gates[Candidate];
    if (!is_lstm_) {
      candidate = apply(Tanh, apply(Add, candidate, apply(Mul, gates[Reset], gates[Memory])));
      const int state =
          apply(Add, candidate, apply(Mul, gates[Update], apply(Sub, previous, candidate)));
      return {state, state};
    }
    candidate = apply(Tanh, candidate);
    const int kept = apply(Mul, gates[Forget], previous);
    const int state = apply(Add, kept, apply(Mul, gates[Input], candidate));
    return {apply(Mul, gates[Output], apply(Tanh, state)), state};
  }

  /// Replaces the activated `gates` with the gradients of their pre-activations, and returns the
  /// gradient of the previous cell state.
  int backward(Gates& gates, const View& cells, int previous, States arriving) {
    using enum ir::ScalarOp;
    const Gates x = gates;
    const auto before_sigmoid = [&](int gate, int a, int b) {
      return through(false, x[gate], apply(Mul, a, b));
    };
    if (!is_lstm_) {
      const int state = apply(Add, arriving.hidden, arriving.cell);
      const int kept = apply(Mul, state, x[Update]);
      const int candidate = through(true, x[Candidate], apply(Sub, state, kept));
      gates = {apply(Mul, candidate, x[Reset]),
               before_sigmoid(Update, state, apply(Sub, previous, x[Candidate])),
               before_sigmoid(Reset, candidate, x[Memory]), candidate};
      return kept;
    }
    const int squashed = apply(Tanh, load(cells));
    const int state =
        apply(Add, arriving.cell, through(true, squashed, apply(Mul, arriving.hidden, x[Output])));
    gates = {before_sigmoid(Input, state, x[Candidate]),
             before_sigmoid(Output, arriving.hidden, squashed),
             before_sigmoid(Forget, state, previous),
             through(true, x[Candidate], apply(Mul, state, x[Input]))};
    return apply(Mul, state, x[Forget]);
  }

  ir::Expression expression;

 private:
  /// Backpropagates `gradient` through a tanh or a sigmoid whose output was `value`.
  int through(bool is_tanh, int value, int gradient) {
    using enum ir::ScalarOp;
    const int once = apply(Mul, gradient, value);
    return apply(Sub, is_tanh ? gradient : once, apply(Mul, once, value));
  }

  bool is_lstm_;
  int64_t size_;
};

void add_forward_times(Plan& plan, const ir::Launch& launch) {
  const View &given = launch.inputs[0], recurrence = transposed(launch.inputs[1]);
  const View recurrent =
      plan.scratch(dense_view(DType::Float32, {given.shape[1], recurrence.shape[1]}));
  View hidden = launch.inputs[2], memory = launch.inputs[3];
  for (int64_t time = 0; time < given.shape[0]; ++time) {
    add_gemm_into(plan, hidden, recurrence, recurrent);
    Cell cell(launch, hidden);
    Cell::Gates gates = cell.load_gates(entry_of(given, time));
    for (int i = 0; i < recurrence.shape[1] / recurrence.shape[0]; ++i)
      gates[i] = cell.apply(ir::ScalarOp::Add, gates[i], cell.load(recurrent, i));
    const Cell::States states = cell.forward(gates, cell.load(memory));
    cell.store(entry_of(launch.outputs[3], time), gates);
    cell.store(memory = entry_of(launch.outputs[2], time), states.cell);
    cell.store(hidden = entry_of(launch.outputs[0], time), states.hidden);
    add_expression(plan, cell.expression);
  }
  add_copy(plan, memory, launch.outputs[1]);
}

void add_backward_times(Plan& plan, const ir::Launch& launch) {
  const View &recurrence = launch.inputs[1], &cells = launch.inputs[2];
  const View &recurrent = launch.outputs[1], &carried = launch.outputs[2];
  const int64_t last = cells.shape[0] - 1;
  for (int64_t time = last; time >= 0; --time) {
    const View result = entry_of(launch.outputs[0], time);
    Cell cell(launch, carried);
    Cell::Gates gates = cell.load_gates(entry_of(launch.inputs[0], time));
    Cell::States arriving{cell.load(entry_of(launch.inputs[4], time)),
                          cell.load(time < last ? carried : launch.inputs[5])};
    if (time < last)
      arriving.hidden = cell.apply(ir::ScalarOp::Add, arriving.hidden, cell.load(recurrent));
    const int previous = cell.load(time > 0 ? entry_of(cells, time - 1) : launch.inputs[3]);
    cell.store(carried, cell.backward(gates, entry_of(cells, time), previous, arriving));
    cell.store(result, gates);
    add_expression(plan, cell.expression);
    add_gemm_into(plan, sliced(result, 1, 0, recurrence.shape[0]), recurrence, recurrent);
  }
}

bool try_resident_lstm(Plan& plan, const ir::Launch& launch) {
  // kHeldGroups and the shared memory size below must match Recurrence in kernels/09_lstm.cuh.
  constexpr int64_t kSmallest = 16, kLargest = 128, kHeldGroups = 11, kFour = 4 * sizeof(float);
  const Shape& shape = launch.inputs[0].shape;
  const int64_t size = launch.inputs[1].shape[1];
  if (std::get<ir::CellKind>(launch.attributes) != ir::CellKind::Lstm || size > kLargest ||
      grain_of(size, {launch.inputs[1]}) % 4 != 0)
    return false;
  const int64_t padded = std::max(threads_for(size), kSmallest);
  // A block takes two sequences if there are more sequences than SMs.
  const int64_t rows = shape[1] > plan.context.gpu->processors() ? 2 : 1;
  Source source;
  std::vector<std::string> sizes, arguments;
  for (const int64_t number : {shape[0], shape[1], size}) sizes.push_back(source.number(number));
  for (const auto* views : {&launch.inputs, &launch.outputs}) {
    for (const View& view : *views) arguments.push_back(source.array(view));
  }
  source.line("{}<{}, {}>({{{}}}, {});", launch.op == ir::Op::Recurrence ? "lstm" : "lstm_gradient",
              padded, rows, listed(sizes), listed(arguments));
  const int64_t unheld = std::max<int64_t>(padded / 8 - kHeldGroups, 0);
  plan.launch(source, {ceil_div(shape[1], rows), 1, 2 * padded, 1,
                       kFour * 2 * padded * (rows + 4 * unheld + 1)});
  return true;
}

}  // namespace

void add_recurrence(Plan& plan, const ir::Launch& launch) {
  if (try_resident_lstm(plan, launch)) return;
  launch.op == ir::Op::Recurrence ? add_forward_times(plan, launch)
                                  : add_backward_times(plan, launch);
}

}  // namespace onnxgrad::cuda
