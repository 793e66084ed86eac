// Loops over a single row: softmax and log-softmax, and the elementwise part of an LSTM or GRU cell
// for one sample, forward and backward.
#include <cmath>

#include "cpu/simd/targets.hpp"
#include "graph/primitives.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/rows.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

LogSumExp softmax(const float* row, int64_t count, bool logarithm, float* result) {
  const auto read = [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
    if (lanes == kLanes) return load(row + i);
    return hn::IfThenElse(hn::FirstN(kFloats, lanes), load(row + i, lanes), splat(-kInfinity));
  };
  Vector largest = splat(-kInfinity);
  each_vector(count, [&](int64_t i, int64_t lanes)
                         ONNXGRAD_LAMBDA { largest = hn::Max(largest, read(i, lanes)); });
  largest = hn::MaxOfLanes(kFloats, largest);

  const bool keeps = result != nullptr && !logarithm;
  // The terms exp(x - max) at the maximum are exactly 1. Summing them apart keeps the precision of
  // the small terms, for log1p.
  Vector ones = splat(0), others = splat(0);
  each_vector(count, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
    const Vector power = decay(hn::Sub(read(i, lanes), largest));
    const auto is_one = hn::Eq(power, splat(1));
    ones = hn::Add(ones, hn::IfThenElseZero(is_one, power));
    others = hn::Add(others, hn::IfThenZeroElse(is_one, power));
    if (keeps) store(power, result + i, lanes);
  });
  const float excess = (hn::GetLane(hn::SumOfLanes(kFloats, ones)) - 1) +
                       hn::GetLane(hn::SumOfLanes(kFloats, others));
  if (keeps) {
    const Vector inverse = splat(1 / (1 + excess));
    each_vector(count, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
      store(hn::Mul(load(result + i, lanes), inverse), result + i, lanes);
    });
    return {};
  }
  const float log_total = std::log1p(excess);
  if (result != nullptr) {
    each_vector(count, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
      store(hn::Sub(hn::Sub(read(i, lanes), largest), splat(log_total)), result + i, lanes);
    });
  }
  return {hn::GetLane(largest), log_total};
}

using namespace ir::gate;

/// cell = forget * previous_cell + input * candidate, and hidden = output * tanh(cell). It is three
/// short loops, since an out-of-order core overlaps the iterations of a short loop, but not of a
/// long one.
void lstm_forward(const CellRow& given, float* cell, float* hidden) {
  const CellRow job = given;
  const auto total = [&](int64_t at, int64_t lanes) ONNXGRAD_LAMBDA {
    return hn::Add(load(job.gates + at, lanes), load(job.recurrent + at, lanes));
  };
  const auto gate = [&](int which) { return job.new_gates + which * job.size; };
  each_vector(Candidate * job.size, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
    store(sigmoid(total(i, lanes)), job.new_gates + i, lanes);
  });
  each_vector(job.size, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
    const Vector candidate = tanh(total(Candidate * job.size + i, lanes));
    store(candidate, gate(Candidate) + i, lanes);
    const Vector kept = hn::Mul(load(gate(Forget) + i, lanes), load(job.previous_cell + i, lanes));
    store(hn::MulAdd(load(gate(Input) + i, lanes), candidate, kept), cell + i, lanes);
  });
  each_vector(job.size, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
    store(hn::Mul(load(gate(Output) + i, lanes), tanh(load(cell + i, lanes))), hidden + i, lanes);
  });
}

void lstm_backward(const CellRow& job, const float* cell, const float* hidden_gradient,
                   float* cell_gradient) {
  each_vector(job.size, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
    const auto gate = [&](int which)
                          ONNXGRAD_LAMBDA { return load(job.gates + which * job.size + i, lanes); };
    const auto give = [&](int which, Vector value, Vector gradient) ONNXGRAD_LAMBDA {
      const Vector slope = hn::NegMulAdd(value, value, which == Candidate ? splat(1) : value);
      store(hn::Mul(gradient, slope), job.new_gates + which * job.size + i, lanes);
    };
    const Vector input = gate(Input), output = gate(Output);
    const Vector forget = gate(Forget), candidate = gate(Candidate);
    const Vector squashed = tanh(load(cell + i, lanes));
    const Vector dh = hn::Add(load(hidden_gradient + i, lanes), load(job.recurrent + i, lanes));
    const Vector dc = hn::MulAdd(hn::Mul(dh, output), hn::NegMulAdd(squashed, squashed, splat(1)),
                                 load(cell_gradient + i, lanes));
    give(Input, input, hn::Mul(dc, candidate));
    give(Output, output, hn::Mul(dh, squashed));
    give(Forget, forget, hn::Mul(dc, load(job.previous_cell + i, lanes)));
    give(Candidate, candidate, hn::Mul(dc, input));
    store(hn::Mul(dc, forget), cell_gradient + i, lanes);
  });
}

/// candidate = tanh(its input projection + reset * memory), and hidden = candidate + update *
/// (previous - candidate). This is ONNX's GRU with linear_before_reset.
void gru_forward(const CellRow& job, float* cell, float* hidden) {
  each_vector(job.size, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
    const auto of = [&](const float* gates, int gate)
                        ONNXGRAD_LAMBDA { return load(gates + gate * job.size + i, lanes); };
    const auto total = [&](int gate) ONNXGRAD_LAMBDA {
      return hn::Add(of(job.gates, gate), of(job.recurrent, gate));
    };
    const auto keep = [&](int gate, Vector value) ONNXGRAD_LAMBDA {
      store(value, job.new_gates + gate * job.size + i, lanes);
      return value;
    };
    const Vector memory = keep(Memory, total(Memory));
    const Vector update = keep(Update, sigmoid(total(Update)));
    const Vector reset = keep(Reset, sigmoid(total(Reset)));
    const Vector candidate =
        keep(Candidate, tanh(hn::MulAdd(reset, memory, of(job.gates, Candidate))));
    const Vector state =
        hn::MulAdd(update, hn::Sub(load(job.previous_cell + i, lanes), candidate), candidate);
    store(state, cell + i, lanes);
    store(state, hidden + i, lanes);
  });
}

void gru_backward(const CellRow& job, const float* /*cell*/, const float* hidden_gradient,
                  float* cell_gradient) {
  each_vector(job.size, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
    const auto at = [&](const float* row) ONNXGRAD_LAMBDA { return load(row + i, lanes); };
    const auto gate = [&](int which) ONNXGRAD_LAMBDA { return at(job.gates + which * job.size); };
    const auto give = [&](int which, Vector gradient) ONNXGRAD_LAMBDA {
      store(gradient, job.new_gates + which * job.size + i, lanes);
    };
    const Vector memory = gate(Memory), update = gate(Update);
    const Vector reset = gate(Reset), candidate = gate(Candidate);
    const Vector dh = hn::Add(hn::Add(at(hidden_gradient), at(job.recurrent)), at(cell_gradient));
    const Vector taken = hn::NegMulAdd(dh, update, dh);
    const Vector inner = hn::Mul(taken, hn::NegMulAdd(candidate, candidate, splat(1)));
    give(Memory, hn::Mul(inner, reset));
    give(Update, hn::Mul(hn::Mul(taken, update), hn::Sub(at(job.previous_cell), candidate)));
    give(Reset, hn::Mul(hn::Mul(inner, memory), hn::NegMulAdd(reset, reset, reset)));
    give(Candidate, inner);
    store(hn::Mul(dh, update), cell_gradient + i, lanes);
  });
}

void fill_rows(Simd& simd) {
  simd.softmax = softmax;
  simd.cells = {{{lstm_forward, lstm_backward}, {gru_forward, gru_backward}}};
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kRows = ONNXGRAD_FOR_EACH_ISA(fill_rows);
#endif
