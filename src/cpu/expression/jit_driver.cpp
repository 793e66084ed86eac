// Chooses the JIT loop's vector width, loop order and kind of stores, and cuts indices into blocks.
#include "cpu/expression/jit_driver.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "core/convert.hpp"
#include "cpu/expression/lanes.hpp"
#include "cpu/view_walk.hpp"

namespace onnxgrad::cpu {
namespace {

using Array = VectorIr::Array;

// The JIT takes expressions of at least kSmallest elements, in rows of at least kNarrowest.
constexpr int64_t kSmallest = 2048, kNarrowest = 8;
// Limits on a block that has sums along its rows. kMostRows sizes the scratch for the partial sums,
// one vector for each row, and kMostColumns bounds their rounding error.
constexpr int64_t kMostRows = 64, kMostColumns = 2048;
constexpr int64_t kMostDrawn = kMostColumns;  // Random numbers in a block, for each array.

/// Whether this is a prologue's result, which goes to the `product` buffer and not to a tensor.
bool is_handed_on(const Array& array) {
  return array.kind == Array::Target && array.view->buffer == ir::kIotaBuffer;
}

/// A result that is too large for the caches is written with non-temporal stores, so that its
/// memory is not read first.
bool gains_by_streaming(const ir::Launch& launch, const Array& array, int64_t lanes) {
  return array.kind == Array::Target && !is_handed_on(array) && array.dtype != DType::Bool &&
         array.view->is_plain() &&
         array.view->size() * static_cast<int64_t>(size_of(array.dtype)) >= kBeyondCacheBytes &&
         !contains(launch.expression.loads, *array.view) &&
         (launch.op == ir::Op::Elementwise || launch.product.shape.back() % lanes == 0);
}

/// Loop interchange. If the inner loop runs down columns, arrays that are the same in every row,
/// such as per-channel values, stay in registers. That saves little in a long expression, and sums
/// along rows need the usual order.
void choose_order(VectorIr& code, int64_t width) {
  constexpr int64_t kMostLines = 32, kWidest = 4096;
  const auto is_same_in_rows = [&](const Array& array) {
    const bool is_read = array.kind == Array::Source && array.dtype == DType::Float32;
    if (!is_read && array.kind != Array::ColumnSums) return false;
    const ir::View& view = *array.view;
    return view.shape.size() > 1 && view.shape.back() == width && view.strides.back() == 1 &&
           view.strides.end()[-2] == 0;
  };
  if (std::ssize(code.lines) > kMostLines || width > kWidest ||
      std::ranges::count(code.arrays, Array::RowSums, &Array::kind) > 0 ||
      std::ranges::count_if(code.arrays, is_same_in_rows) < 2)
    return;
  for (Array& array : code.arrays) array.stays = is_same_in_rows(array);
}

/// The prefetch distance in bytes: to what the loop reaches after about a page of data.
int64_t lead_of(const Runs& block, int64_t element_bytes) {
  constexpr int64_t kPage = 4096;
  if (block.pitch <= block.count) return kPage;
  return ceil_div(kPage, block.count * element_bytes) * block.pitch * element_bytes;
}

}  // namespace

std::unique_ptr<JitLoop> JitLoop::compile(const KernelSpec& spec, Kernel& owner) {
  if (!spec.simd.has_jit || spec.launch.expression.size < kSmallest) return nullptr;
  int64_t width = 0;
  const auto fit = [&](const ir::View& view) {
    if (view.shape.size() > 1) width = std::gcd(width, view.shape.back());
  };
  std::ranges::for_each(spec.launch.expression.loads, fit);
  for (const ir::Store& store : spec.launch.expression.stores) fit(store.view);
  if (width != 0 && width < kNarrowest) return nullptr;
  if (width != 0) return compile(spec, owner, width, width % kNarrowest != 0);
  // An epilogue gets one run for each row of the result. Without masked tails, runs that are not
  // whole vectors would fall back to the tile program.
  if (ir::is_matmul_or_conv(spec.launch.op) &&
      spec.launch.product.shape.back() % spec.simd.lanes != 0) {
    if (std::unique_ptr<JitLoop> loop = compile(spec, owner, 0, true)) return loop;
  }
  return compile(spec, owner, 0, false);
}

std::unique_ptr<JitLoop> JitLoop::compile(const KernelSpec& spec, Kernel& owner, int64_t width,
                                          bool has_tails) {
  const int64_t lanes = has_tails ? spec.simd.lanes : std::gcd(width, spec.simd.lanes);
  std::optional<VectorIr> code = to_vector_ir(spec, lanes);
  if (!code) return nullptr;
  code->has_tails = has_tails;
  const bool is_alone =
      spec.launch.op == ir::Op::Elementwise && std::ranges::none_of(code->arrays, is_handed_on);
  if (!is_alone) choose_order(*code, width);
  // A kernel normally prefetches for its epilogue or prologue, but an AMX GEMM has little room to.
  code->prefetches = is_alone || (spec.simd.amx.multiply != nullptr &&
                                  ir::is_matmul_or_conv(spec.launch.op) && !code->by_columns());
  std::unique_ptr<JitLoop> loop(new JitLoop(spec.simd));
  loop->width_ = width;
  loop->by_columns_ = code->by_columns();
  loop->sums_rows_ = std::ranges::any_of(
      code->arrays, [](const Array& array) { return array.kind == Array::RowSums; });
  loop->counts_overflows_ = !spec.launch.expression.overflow_counts.empty();
  loop->machine_ = generate_x86(*code);
  if (loop->machine_.run == nullptr) return nullptr;
  for (Array& array : code->arrays) {
    // A loop down columns must write whole cache lines, or non-temporal stores would send partial
    // lines to memory.
    const bool fills_lines =
        !loop->by_columns_ ||
        std::gcd(width, loop->machine_.columns_at_once) * size_of(array.dtype) % kAlignment == 0;
    array.streamed = !has_tails && fills_lines && gains_by_streaming(spec.launch, array, lanes);
  }
  if (std::ranges::any_of(code->arrays, &Array::streamed))
    loop->streaming_machine_ = generate_x86(*code);
  loop->scalars_ = {owner.shared_bytes, lanes * std::ssize(code->scalars)};
  loop->cursors_ = {owner.worker_bytes, std::ssize(code->arrays)};
  loop->sums_ = {owner.worker_bytes, loop->sums_pitch(lanes) * std::ssize(code->arrays)};
  loop->draws_ = std::ranges::count(code->arrays, Array::Drawn, &Array::kind);
  loop->drawn_ = {owner.worker_bytes, loop->draws_ * kMostDrawn + kMostLanes};
  loop->code_ = std::move(*code);
  return loop;
}

int64_t JitLoop::sums_pitch(int64_t lanes) const { return (sums_rows_ ? kMostRows : 1) * lanes; }

bool JitLoop::streams(const ir::View& view) const {
  return is_streaming_ && std::ranges::any_of(code_.arrays, [&](const Array& array) {
           return array.streamed && array.view == &view;
         });
}

void JitLoop::begin(const Frame& frame) {
  const auto is_ready = [&](const Array& target) {
    if (!target.streamed) return true;
    const std::byte* start = frame.at(*target.view);
    return reinterpret_cast<uintptr_t>(start) % kAlignment == 0 &&
           std::ranges::none_of(code_.arrays, [&](const Array& source) {
             return source.kind == Array::Source && frame.at(*source.view) == start;
           });
  };
  is_streaming_ = streaming_machine_.run != nullptr && std::ranges::all_of(code_.arrays, is_ready);
  float* values = scalars_.in(frame.shared_scratch);
  for (const ir::View* view : code_.scalars) {
    load_lanes(simd_, view->dtype, frame.at(*view), {1, code_.lanes, 0, 0}, values);
    values += code_.lanes;
  }
}

inline std::pair<int64_t, int64_t> JitLoop::locate(const Frame& frame, const ir::View& view,
                                                   Piece& block) const {
  const size_t rank = view.shape.size();
  const int64_t stride = view.strides.back();
  if (rank == 1) return {block.first * stride, block.pitch * stride};
  if (!view.picks.empty()) {
    // Keep the runs that pick the same table row. Most rows of an embedding's gradient pick the
    // same row, of zeros.
    const int64_t* picks = frame.at<int64_t>(view.picks[0]) + block.first / view.shape[1];
    const int64_t* end = picks + (block.pitch == view.shape[1] ? block.rows : 1);
    block.rows = std::find_if(picks, end, [&](int64_t row) { return row != *picks; }) - picks;
    return {picked_offset(frame, view, block.first), 0};
  }
  const int64_t length = view.shape.back();
  const auto [row, column] = length == width_ ? block.start : divide(block.first, length);
  const int64_t offset = offset_of(view, row, rank - 1) + column * stride;
  if (block.rows == 1) return {offset, 0};
  const auto [rows_apart, shift] = length == width_ ? block.spacing : divide(block.pitch, length);
  if (shift != 0) {
    block.rows = std::min(block.rows, ceil_div(length - column, block.pitch));
    return {offset, block.pitch * stride};
  }
  if (const int64_t height = view.shape[rank - 2]; rank > 2) {
    block.rows = std::min(block.rows, ceil_div(height - divide(row, height).rest, rows_apart));
  }
  return {offset, rows_apart * view.strides[rank - 2]};
}

int64_t JitLoop::run_block(const Workspace& workspace, Piece block, const float* product) const {
  if (sums_rows_) block.rows = std::min(block.rows, kMostRows);
  // A loop down columns gets blocks of about kArea elements, but is not cut below kFewestRows.
  constexpr int64_t kFewestRows = 16, kArea = 16384;
  if (by_columns_ && block.size() > kArea)
    block.rows = std::min(block.rows, std::max(kFewestRows, kArea / block.count));
  if (draws_ > 0) block.rows = std::min(block.rows, kMostDrawn / block.count);
  Cursor* const cursors = cursors_.in(workspace.scratch);
  for (int64_t i = 0; i < std::ssize(code_.arrays); ++i) {
    const Array& array = code_.arrays[i];
    if (array.kind == Array::Product || is_handed_on(array)) {
      cursors[i] = {product, block.count * static_cast<int64_t>(sizeof(float))};
      continue;
    }
    const auto [offset, step] = array.kind == Array::OverflowCount
                                    ? std::pair<int64_t, int64_t>()
                                    : locate(workspace.frame, *array.view, block);
    if (array.kind == Array::Drawn) continue;
    if (array.kind >= Array::RowSums) {
      cursors[i] = {sums_.in(workspace.scratch) + i * sums_pitch(code_.lanes),
                    static_cast<int64_t>(code_.lanes * sizeof(float))};
      continue;
    }
    const size_t size = size_of(array.dtype);
    const void* data = array.kind == Array::ColumnSums ? workspace.totals[array.reduction]
                                                       : workspace.frame.at(*array.view);
    const auto bytes = static_cast<int64_t>(size);
    cursors[i] = {advance(data, offset, size), step * bytes,
                  code_.prefetches ? lead_of(block, bytes) : 0};
  }
  if (draws_ > 0) draw(workspace, block);
  const bool is_aligned = ((block.first | block.pitch) & (code_.lanes - 1)) == 0;
  (is_streaming_ && is_aligned ? streaming_machine_ : machine_)
      .run(cursors, block.rows, block.count, scalars_.in(workspace.frame.shared_scratch));
  if (sums_rows_ || counts_overflows_) finish_sums(workspace, block);
  return block.rows;
}

void JitLoop::draw(const Workspace& workspace, const Piece& block) const {
  float* uniform = drawn_.in(workspace.scratch);
  for (size_t i = 0; i < code_.arrays.size(); ++i) {
    const Array& array = code_.arrays[i];
    if (array.kind != Array::Drawn) continue;
    Piece same = block;
    const auto [offset, step] = locate(workspace.frame, *array.view, same);
    simd_.draw(*workspace.frame.at<uint64_t>(*array.key), array.view->offset + offset,
               {block.rows, block.count, step, array.view->strides.back()}, uniform);
    cursors_.in(workspace.scratch)[i] = {uniform,
                                         block.count * static_cast<int64_t>(sizeof(float))};
    uniform += kMostDrawn;
  }
}

void JitLoop::finish_sums(const Workspace& workspace, const Piece& block) const {
  for (int64_t i = 0; i < std::ssize(code_.arrays); ++i) {
    const Array& array = code_.arrays[i];
    const float* sums = sums_.in(workspace.scratch) + i * sums_pitch(code_.lanes);
    if (array.kind == Array::OverflowCount) {
      const auto* counts = reinterpret_cast<const uint32_t*>(sums);
      if (const int64_t count = std::accumulate(counts, counts + code_.lanes, int64_t{0});
          count > 0)
        std::atomic_ref(*workspace.frame.at<int64_t>(*array.view)) += count;
    } else if (array.kind == Array::RowSums) {
      Piece same = block;
      const auto [offset, step] = locate(workspace.frame, *array.view, same);
      const bool is_double = array.dtype == DType::Float64;
      (is_double ? simd_.sum_doubles : simd_.sum_floats)(
          advance(workspace.totals[array.reduction], offset, size_of(array.dtype)), sums,
          {block.rows, is_double ? code_.lanes / 2 : code_.lanes, step, 0});
    }
  }
}

int64_t JitLoop::run(const Workspace& workspace, const Runs& indices, const float* product) const {
  const int64_t odd_bits = code_.has_tails ? 0 : code_.lanes - 1;
  if (width_ != 0 && ((indices.first | indices.pitch) & odd_bits) != 0) return 0;
  const auto from = [&](int64_t done) { return product != nullptr ? product + done : nullptr; };
  const int64_t longest = sums_rows_ || draws_ > 0 ? kMostColumns : indices.count;
  if (indices.rows > 1) {
    if ((indices.count & odd_bits) != 0) return 0;
    const Division spacing = in_rows(indices.pitch);
    for (int64_t row = 0; row < indices.rows;) {
      const Runs rest{indices.row(row).first, indices.count, indices.rows - row, indices.pitch};
      const Division start = in_rows(rest.first);
      if (rest.count <= longest &&
          (width_ == 0 || (spacing.rest == 0 && start.rest + rest.count <= width_))) {
        row += run_block(workspace, {rest, start, spacing}, from(row * rest.count));
      } else {
        run(workspace, {rest.first, rest.count}, from(row++ * rest.count));
      }
    }
    return indices.count;
  }
  const int64_t count = indices.count & ~odd_bits;
  for (int64_t done = 0; done < count;) {
    const Division start = in_rows(indices.first + done);
    const int64_t room = width_ != 0 ? width_ - start.rest : count;
    const int64_t columns = std::min({count - done, room, longest});
    const int64_t rows = columns == width_ ? divide(count - done, width_).quotient : 1;
    const Piece block{{indices.first + done, columns, rows, columns}, start, {1, 0}};
    done += columns * run_block(workspace, block, from(done));
  }
  return count;
}

}  // namespace onnxgrad::cpu
