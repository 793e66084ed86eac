// Loops over one tile for each of the four types that the CPU computes in: float32, float64, int64
// and uint64. Here "lane" means such a type (core/lane_types.hpp), and not a SIMD lane. The tile
// program uses these for loads, stores, conversions, reductions, and whatever a register program
// cannot do.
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

/// The loop for `op`, where `lane` is the lane type of its last operand. A Cast only copies.
TileFunction tile_function(const Simd& simd, ir::ScalarOp op, DType lane);
/// The loop that converts the lane type `from` to the lane type of `to`, or to 0 and 1 if `to` is
/// Bool. Null if there is nothing to do.
TileFunction conversion(DType from, DType to);
Accumulate accumulator(const Simd& simd, ir::Combiner combiner, DType lane);
/// Fills `values` with the identity element of a reduction.
void fill_neutral(ir::Combiner combiner, DType lane, void* values, int64_t count);

/// These convert between a strided block of `dtype` and contiguous `values` of its lane type.
void load_lanes(const Simd& simd, DType dtype, const void* source, const Block& block,
                void* values);
void store_lanes(const Simd& simd, const void* values, const Block& block, DType dtype,
                 void* target);

}  // namespace onnxgrad::cpu
