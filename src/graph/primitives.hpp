// The primitives that every graph is made of, as plain data.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <variant>

#include "core/shape.hpp"
#include "graph/scalar_ops.hpp"

namespace onnxgrad::ir {

// Images are [batch, positions..., channels], and conv weights [taps..., channels / groups,
// filters].
#define ONNXGRAD_PRIMITIVES(X)                                                                    \
  X(Input)       /* Slot: given anew at each run */                                               \
  X(State)       /* Stored: memory that outlives programs, never folded */                        \
  X(Constant)    /* Stored */                                                                     \
  X(Iota)        /* each element is its row-major index */                                        \
  X(Elementwise) /* ScalarOp, on operands of one shape */                                         \
  X(Reshape)                                                                                      \
  X(Transpose)      /* Axes */                                                                    \
  X(Broadcast)      /* along axes of size 1 */                                                    \
  X(Slice)          /* Regions, of which there is one */                                          \
  X(Proxy)          /* Name: marks the gradient that passes it as one that loss scaling tracks */ \
  X(StopGradient)   /* (value, and perhaps another that gets the gradient in its place) */        \
  X(Assemble)       /* Regions: (fill, pieces...), the pieces not overlapping; pad and concat */  \
  X(Gather)         /* Along: (data, indices) */                                                  \
  X(Scatter)        /* Along: (base, indices, updates) */                                         \
  X(Reduce)         /* Combiner, over the axes that become size 1 */                              \
  X(OverflowCount)  /* float: the int64 count of elements that are not smaller in size */         \
  X(MatMul)         /* ([batch..., m, k], [batch..., k, n]) */                                    \
  X(Conv)           /* Window: (image, weight) */                                                 \
  X(ConvDataGrad)   /* Window: (output gradient, weight) */                                       \
  X(ConvWeightGrad) /* Window: (image, output gradient) */                                        \
  X(MaxPool)        /* Window: image -> (maximum, uint8 tap that held it) */                      \
  X(MaxPoolGrad)    /* Window: (output gradient, taps) */                                         \
  X(SumPool)        /* Window */                                                                  \
  X(SumPoolGrad)    /* Window */                                                                  \
  X(Softmax)        /* along the last axis, as are the next two */                                \
  X(LogSoftmax)                                                                                   \
  X(CrossEntropy)   /* (logits, labels) -> (loss, log of the sum of exponentials) */              \
  X(Norm)           /* Normalization: (x, scale, bias) -> (y, mean, variance) */                  \
  X(Recurrence)     /* CellKind: (gate inputs, weight, h, c) -> (all h, last c, all c, gates) */  \
  X(RecurrenceGrad) /* (gates, weight, all c, c, d all h, d last c) -> (d gates, dh, dc) */       \
  X(Attention)      /* Scoring: see AttentionOperand */                                           \
  X(AttentionGrad)  /* Scoring: the same and a gradient -> those of query, key, value, [bias] */  \
  X(HostCall)       /* HostFunction */                                                            \
  X(List)           /* bool, false if absent: a sequence while it is lowered, which never runs */ \
  X(Check)          /* Bounds: fails the run unless all elements are within them */               \
  X(Guard)          /* Stored: ends the run as a miss unless the operand equals it */             \
  X(Assign)         /* (state, value), after every Check and Guard */                             \
  X(Send)           /* Parcel: (states...), once they are assigned */                             \
  X(Output)         /* Slot */

enum class Op : uint8_t {
#define ONNXGRAD_ENUMERATE(name) name,
  ONNXGRAD_PRIMITIVES(ONNXGRAD_ENUMERATE)
#undef ONNXGRAD_ENUMERATE
};

std::string_view name_of(Op op);

/// Shares its operand's memory.
constexpr bool is_view(Op op) { return op >= Op::Reshape && op <= Op::StopGradient; }
constexpr bool is_product(Op op) { return op >= Op::MatMul && op <= Op::ConvWeightGrad; }
/// Has no result, and is kept for what it does.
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

/// Small tensors are equal by their bits, and all others only to themselves.
struct Stored {
  static constexpr int64_t kSmall = 16;
  Tensor tensor;
  bool operator==(const Stored& other) const;
};

/// Evenly spaced elements of a larger tensor. The smaller tensor's shape gives their number.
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

/// Position `o` of the output reads `o * stride + tap * dilation - pad`. The padding at the end
/// follows from the shapes.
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

struct Scoring {
  double scale = 1;
  double fill = 0;                 // The score of a key that is not visible.
  bool zero_if_undefined = false;  // For a query whose scores are all minus infinity.
  bool is_plain = false;           // It has no mask, bias or dropout.
  bool may_drop = true;
  bool operator==(const Scoring&) const = default;
};

/// Both have four gates, and the rows of the recurrent weight feed the first of them.
enum class CellKind : uint8_t { Lstm, Gru };

namespace gate {
enum OfLstm : uint8_t { Input, Output, Forget, Candidate };
/// Memory is what the reset gate scales. The input's part of the candidate comes last here too.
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
/// From the operands, the results and the results' gradients, the operands' gradients.
using HostGradient = std::function<std::vector<Value>(
    const std::vector<Value>&, const std::vector<Value>&, const std::vector<Value>&)>;
struct Host {
  HostKernel kernel;
  HostGradient gradient{};
  /// All tensors share this many first axes, whose items are independent. Then any thread may call
  /// the kernel for some items, with those axes as one, and it must not fail.
  int batch_rank = 0;
};
using HostFunction = std::shared_ptr<const Host>;

/// Exchanges state with other replicas while a program goes on. Neither call can fail.
class BucketSender {
 public:
  virtual ~BucketSender() = default;
  virtual void send(int bucket) = 0;
  /// Is called after each step, from the first Send on.
  virtual void progress() = 0;
};

struct GradientBucket {
  BucketSender* sender;
  int bucket;
  bool operator==(const GradientBucket&) const = default;
};

using Attributes = std::variant<std::monostate, Slot, Stored, ScalarOp, Axes, Regions, Combiner,
                                Along, Window, Normalization, Bounds, HostFunction, Name, float,
                                Scoring, bool, GradientBucket, CellKind>;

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
  std::shared_ptr<const std::string> origin;  // What it was built for, in the user's terms.
  bool withdrawn = false;                     // An effect that another has replaced.

  template <class T>
  const T& get() const {
    return std::get<T>(attributes);
  }
  bool is(ScalarOp scalar) const { return op == Op::Elementwise && get<ScalarOp>() == scalar; }
};

/// Where a view's elements lie, given where its operand's do.
struct Placement {
  Strides strides;
  int64_t offset = 0;
};
/// Nothing for a Reshape that needs a copy.
std::optional<Placement> place_view(const Node& view, const Shape& shape, const Strides& strides);
Placement place_region(const Region& region, const Strides& strides);

}  // namespace onnxgrad::ir
