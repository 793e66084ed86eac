// The four types that the CPU computes in, and the loop for each operation on each of them.
#pragma once

#include "core/lane_types.hpp"
#include "cpu/simd/simd.hpp"
#include "graph/primitives.hpp"

namespace onnxgrad::cpu {

/// Calls `visit` with a value of the C++ type of `lane`.
template <class Visit>
decltype(auto) with_lane(DType lane, Visit&& visit) {
  switch (lane) {
    case DType::Float32: return visit(float{});
    case DType::Float64: return visit(double{});
    case DType::Int64: return visit(int64_t{});
    default: return visit(uint64_t{});
  }
}

/// `lane` is that of the last operand. A Cast only copies.
TileFunction tile_function(const Simd& simd, ir::ScalarOp op, DType lane);
/// Converts from one lane to that of `to`, or gives the truth value. Null if there is nothing to
/// do.
TileFunction conversion(DType from, DType to);
Accumulate accumulator(const Simd& simd, ir::Combiner combiner, DType lane);
void fill_neutral(ir::Combiner combiner, DType lane, void* values, int64_t count);

/// Between memory of type `dtype` and gapless values in its lane.
void load_lanes(const Simd& simd, DType dtype, const void* source, const Block& block,
                void* values);
void store_lanes(const Simd& simd, const void* values, const Block& block, DType dtype,
                 void* target);

}  // namespace onnxgrad::cpu
