// The primitive operations of the graph IR, their attributes, and Node. ONNX operators, losses and
// optimizers are all built from these, and only these have gradient rules.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <variant>

#include "core/shape.hpp"
#include "graph/scalar_ops.hpp"

namespace onnxgrad::ir {

// Each comment gives the primitive's attribute type, and then (operands) -> (results). Images are
// channels-last, as [batch, positions..., channels]. Convolution weights are [taps..., channels /
// groups, filters], where a tap is one position of the window.
#define ONNXGRAD_PRIMITIVES(X)                                                                    \
  X(Input)       /* Slot: given anew at each run */                                               \
  X(State)       /* Stored: memory that outlives programs, never folded */                        \
  X(Constant)    /* Stored */                                                                     \
  X(Iota)        /* each element is its row-major index */                                        \
  X(Elementwise) /* ScalarOp, on operands of one shape */                                         \
  X(Reshape)                                                                                      \
  X(Transpose)       /* Axes */                                                                   \
  X(Broadcast)       /* along axes of size 1 */                                                   \
  X(Slice)           /* Regions, of which there is one */                                         \
  X(Proxy)           /* Name: an identity whose gradient loss scaling tracks */                   \
  X(StopGradient)    /* (value, and perhaps another that gets the gradient in its place) */       \
  X(Assemble)        /* Regions: (fill, pieces...), the pieces not overlapping; pad and concat */ \
  X(Gather)          /* Along: (data, indices) */                                                 \
  X(Scatter)         /* Along: (base, indices, updates) */                                        \
  X(Reduce)          /* Combiner, over the axes that become size 1 */                             \
  X(OverflowCount)   /* float: the int64 count of elements with |x| >= it, or NaN */              \
  X(QuantizedMatMul) /* Quantization: (matrix, codes, scales, zero points) */                     \
  X(MatMul)          /* ([batch..., m, k], [batch..., k, n]) */                                   \
  X(Conv)            /* Window: (image, weight) */                                                \
  X(ConvDataGrad)    /* Window: (output gradient, weight) */                                      \
  X(ConvWeightGrad)  /* Window: (image, output gradient) */                                       \
  X(MaxPool)         /* Window: image -> (maximum, uint8 tap that held it) */                     \
  X(MaxPoolGrad)     /* Window: (output gradient, taps) */                                        \
  X(SumPool)         /* Window */                                                                 \
  X(SumPoolGrad)     /* Window */                                                                 \
  X(Softmax)         /* along the last axis, as are the next two */                               \
  X(LogSoftmax)                                                                                   \
  X(CrossEntropy)   /* (logits, labels) -> (loss, log of the sum of exponentials) */              \
  X(Norm)           /* Normalization: (x, scale, bias) -> (y, mean, variance) */                  \
  X(Recurrence)     /* CellKind: (gate inputs, weight, h, c) -> (all h, last c, all c, gates) */  \
  X(RecurrenceGrad) /* (gates, weight, all c, c, d all h, d last c) -> (d gates, dh, dc) */       \
  X(Attention)      /* Scoring: see AttentionOperand */                                           \
  X(AttentionGrad)  /* Scoring: (Attention's operands, dy) -> (dq, dk, dv, [dbias]) */            \
  X(HostCall)       /* HostFunction */                                                            \
  X(List)           /* bool, false if absent: an ONNX sequence, only during lowering */           \
  X(Check)          /* Bounds: fails the run unless all elements are within them */               \
  X(Guard)          /* Stored: ends the run as a miss unless the operand equals it */             \
  X(Assign)         /* (state, value), after every Check and Guard */                             \
  X(Send)           /* GradientBucket: (states...), once they are assigned */                     \
  X(Output)         /* Slot */

enum class Op : uint8_t {
#define ONNXGRAD_ENUMERATE(name) name,
  ONNXGRAD_PRIMITIVES(ONNXGRAD_ENUMERATE)
#undef ONNXGRAD_ENUMERATE
};

std::string_view name_of(Op op);

/// Whether the result shares its operand's memory.
constexpr bool is_view(Op op) { return op >= Op::Reshape && op <= Op::StopGradient; }
/// Whether it is a matmul, a convolution, or one of a convolution's gradients.
constexpr bool is_matmul_or_conv(Op op) { return op >= Op::MatMul && op <= Op::ConvWeightGrad; }
/// Whether it has no result, and is kept for its side effect.
constexpr bool is_effect(Op op) { return op >= Op::Check; }

struct Type {
  DType dtype = DType::Undefined;
  Shape shape;
  bool operator==(const Type&) const = default;
};

struct Slot {
  int index;
  bool operator==(const Slot&) const = default;
};

/// A tensor as an attribute. Small ones compare by their bits, and all others by identity.
struct Stored {
  static constexpr int64_t kSmall = 16;
  Tensor tensor;
  bool operator==(const Stored& other) const;
};

/// A strided slice of a larger tensor. The counts come from the smaller tensor's shape.
struct Region {
  std::vector<int64_t> starts, steps;
  bool operator==(const Region&) const = default;
};
using Regions = std::vector<Region>;

/// Replace is only for Scatter, where the last update wins.
enum class Combiner : uint8_t { Sum, Max, Min, Product, Replace };

struct Along {
  int axis;
  Combiner combiner = Combiner::Replace;
  bool operator==(const Along&) const = default;
};

/// The geometry of a convolution or pooling, with one entry for each spatial axis. Output position
/// `o` reads the input at `o * stride + tap * dilation - pad`. The padding at the end follows from
/// the shapes.
struct Window {
  std::vector<int64_t> kernel, strides, dilations, pads;
  int64_t groups = 1;
  bool direct = false;     // Forbids algorithms that round differently or spread a NaN.
  bool half_sums = false;  // Permits sums in float16, on a device that gains by them.

  int rank() const { return static_cast<int>(kernel.size()); }
  int64_t extent(int axis) const { return dilations[axis] * (kernel[axis] - 1) + 1; }
  bool operator==(const Window&) const = default;
};

struct Normalization {
  Axes axes;
  double epsilon;
  bool centered = true;  // If not, the mean counts as zero, as in RMSNorm.
  bool operator==(const Normalization&) const = default;
};

/// How a weight is stored. See builders/quantized_matmul.hpp.
struct Quantization {
  int64_t bits, block;
  bool is_backward = false;
  bool operator==(const Quantization&) const = default;
};

/// How attention computes its scores. The formula is in builders/attention.hpp.
struct Scoring {
  double scale = 1;
  double fill = 0;                 // The score of a key that is not visible.
  bool zero_if_undefined = false;  // A query whose scores are all -inf gives 0, and not NaN.
  bool is_plain = false;           // It has no mask, bias or dropout.
  bool may_drop = true;            // False if the dropout ratio is known to be 0.
  bool operator==(const Scoring&) const = default;
};

/// Both cells have four gate blocks, in the orders below. The recurrent weight feeds all four of an
/// LSTM's, and the first three of a GRU's.
enum class CellKind : uint8_t { Lstm, Gru };

namespace gate {
enum OfLstm : uint8_t { Input, Output, Forget, Candidate };
/// Memory is the recurrent part of the candidate, which the reset gate scales. The input's part is
/// the fourth block, at the index of the LSTM's Candidate.
enum OfGru : uint8_t { Memory, Update, Reset };
}  // namespace gate

struct Name {
  std::string text;
  bool operator==(const Name&) const = default;
};

struct Bounds {
  double lowest, highest;
  std::string message;  // "{}" stands for the element at fault.
  bool operator==(const Bounds&) const = default;
};

/// Fills contiguous results from contiguous operands. It must be safe on any operand values.
using HostKernel = std::function<void(std::span<const Tensor>, std::span<const Tensor>)>;
class Value;
/// Builds the operands' gradients from (operands, results, the results' gradients).
using HostGradient = std::function<std::vector<Value>(
    const std::vector<Value>&, const std::vector<Value>&, const std::vector<Value>&)>;
/// An operation that plain C++ computes on the CPU.
struct Host {
  HostKernel kernel;
  HostGradient gradient{};
  /// The number of leading batch axes that all tensors share. If it is positive, any thread may
  /// call the kernel on a part of the batch, with those axes flattened into one, and it must not
  /// fail.
  int batch_rank = 0;
};
using HostFunction = std::shared_ptr<const Host>;

/// All-reduces gradient buckets with other replicas while a program runs. Neither call can fail.
class BucketSender {
 public:
  virtual ~BucketSender() = default;
  virtual void send(int bucket) = 0;
  /// Is called after each launch, from the first Send on.
  virtual void progress() = 0;
};

struct GradientBucket {
  BucketSender* sender;
  int bucket;
  bool operator==(const GradientBucket&) const = default;
};

using Attributes = std::variant<std::monostate, Slot, Stored, ScalarOp, Axes, Regions, Combiner,
                                Along, Window, Normalization, Bounds, HostFunction, Name, float,
                                Scoring, bool, GradientBucket, CellKind, Quantization>;

/// The part of a training step that a node belongs to.
enum class Phase : uint8_t { Forward, Loss, Backward, Update };

using ValueId = int;

struct Node {
  Op op;
  std::vector<ValueId> inputs;
  Attributes attributes;
  std::vector<Type> types;  // Of its results, whose ids follow one another.
  ValueId first_result = 0;
  Phase phase = Phase::Forward;
  std::shared_ptr<const std::string> origin;  // Its source for messages, such as an ONNX node.
  bool withdrawn = false;                     // An effect that another has replaced.

  template <class T>
  const T& get() const {
    return std::get<T>(attributes);
  }
  bool is(ScalarOp scalar) const { return op == Op::Elementwise && get<ScalarOp>() == scalar; }
};

/// A view's strides, and its offset from its operand's first element.
struct Placement {
  Strides strides;
  int64_t offset = 0;
};
/// Places a view whose operand has `shape` and `strides`. Empty for a Reshape that needs a copy.
std::optional<Placement> place_view(const Node& view, const Shape& shape, const Strides& strides);
Placement place_region(const Region& region, const Strides& strides);

}  // namespace onnxgrad::ir
