// Token packing. A batch of texts is a padded array [batch, positions], and most of a transformer
// treats each token by itself. This pass runs those layers on a list of only the tokens that
// matter, and pads again for what mixes tokens, such as attention. It comes before autodiff, so the
// backward pass shrinks likewise.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// Some of a batch's tokens, as the rows of a matrix with room to spare. All three are inputs, so
/// that one program serves any batch that fits.
struct TokenList {
  Value tokens;  // int64 [rows]: the index of each row's token in the flattened batch.
  Value rows;    // int64 [batch * positions]: the row that stands for each token.
  /// float32 [rows], 1 or 0. The spare rows are at the end, and reach each matmul as zeros, which
  /// the CPU's GEMM skips.
  Value is_used;
};

struct TokenPacking {
  Value ids;         // [batch, positions], from which the axis of positions is traced.
  Values labels;     // Tokens that share a row may differ in these.
  TokenList needed;  // Without padding, and with one row for tokens that must give equal values.
  TokenList labelled{};  // Those whose cross-entropy counts. It may be absent.
};

/// Replaces each of `roots` by an equal value that is computed on packed tokens.
void pack_tokens(const TokenPacking& packing, const std::vector<Value*>& roots);

}  // namespace onnxgrad::ir
