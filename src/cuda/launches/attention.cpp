// Attention and its gradient, by the first of three methods that applies:
// 1. cuDNN, for a bf16 or fp16 forward pass with no mask, bias or dropout.
// 2. The tiled kernels of tiled_attention.cpp.
// 3. For heads too wide for those, unfused GEMMs around a masked softmax kernel. This stores whole
// score matrices, so it takes a limited number of heads at a time.
#include "graph/builders/attention.hpp"

#include "cuda/launches/specs.hpp"
#include "cuda/plan.hpp"

namespace onnxgrad::cuda {
namespace {

bool try_fused_attention(Plan& plan, const ir::Launch& launch) {
  const auto& scoring = std::get<ir::Scoring>(launch.attributes);
  if (launch.op != ir::Op::Attention || !scoring.is_plain) return false;
  const std::vector views{launch.inputs[ir::Query], launch.inputs[ir::Key],
                          launch.inputs[ir::ValueHeads], launch.outputs[0]};
  AttentionSpec spec{{}, static_cast<float>(scoring.scale)};
  for (size_t i = 0; i < views.size(); ++i) {
    const std::optional<Operand> operand = heads_of(views[i]);
    if (!operand || views[i].dtype != views[0].dtype) return false;
    spec.operands[i] = *operand;
  }
  const std::shared_ptr<Routine> routine = plan.context.routine(spec);
  if (routine) plan.call(routine, views);
  return routine != nullptr;
}

/// An operand as a batch of matrices. `whole` is the view itself if cuBLASLt can take it, and else
/// scratch. `joined` is the same memory as [heads, positions, width].
struct Heads {
  Heads(Plan& plan, const View& view)
      : whole(matrix_of(view) ? view : plan.scratch(dense_view(view.dtype, view.shape))),
        joined(whole) {
    const int64_t positions = view.shape.end()[-2], width = view.shape.back();
    joined.shape = {view.size() / (positions * width), positions, width};
    joined.strides = {matrix_of(whole)->batch_stride, whole.strides.end()[-2],
                      whole.strides.back()};
  }

  View whole, joined;
};

/// Source text for the offset in `view` of the kernel's variables `row` and `key`.
std::string place_in(Source& source, const View& view) {
  const std::string row = source.offset(sliced(view, view.shape.size() - 1, 0, 1), "row");
  return fmt::format("{} + key * {}", row, source.number(view.strides.back()));
}

/// `matrices` are the scores S and the probabilities P, and for the backward pass dP and dS. Each
/// is [heads, queries, keys].
void add_masked_softmax(Plan& plan, const ir::Launch& launch, int64_t first_head,
                        const std::array<View, 4>& matrices) {
  const Shape& shape = matrices[0].shape;
  Source source;
  std::vector arguments{
      scoring_of(source, launch, source.number(first_head * shape[1]), shape[0] * shape[1])};
  arguments.push_back(masks_of(launch, true, [&](const View& view) {
    const std::string array = source.array(view);
    return std::pair(array, place_in(source, view));
  }));
  for (const View& view : matrices) arguments.push_back(source.array(view));
  source.line("attend<{}>({});", launch.op == ir::Op::AttentionGrad, listed(arguments));
  plan.launch(source, grid_of_rows(shape[0] * shape[1], shape[2]));
}

}  // namespace

std::string scoring_of(Source& source, const ir::Launch& launch, const std::string& first_row,
                       int64_t rows) {
  const auto& scoring = std::get<ir::Scoring>(launch.attributes);
  std::vector job{first_row, source.number(rows),
                  source.number(launch.inputs[ir::Key].shape.end()[-2])};
  for (const double number : {scoring.scale, scoring.fill})
    job.push_back("float(" + source.real(number) + ")");
  job.emplace_back(scoring.zero_if_undefined ? "true" : "false");
  for (const int operand : {ir::RandomKey, ir::Ratio})
    job.push_back(scoring.may_drop ? source.array(launch.inputs[operand]) + "[0]" : "0");
  return fmt::format("Scoring{{{}}}", listed(job));
}

std::string masks_of(const ir::Launch& launch, bool gives_gradient, const Locate& locate) {
  std::vector<std::string> functions;
  for (const int operand : {ir::Visible, ir::Bias}) {
    const auto [array, place] = locate(launch.inputs[operand]);
    functions.push_back(fmt::format(
        "[&, mask = {}](Index row, Index key) {{ return float(mask[{}]); }}", array, place));
  }
  functions.emplace_back("[](Index, Index, float) {}");
  if (gives_gradient && launch.outputs.size() > ir::kBiasGradient) {
    const auto [array, place] = locate(launch.outputs[ir::kBiasGradient]);
    functions.back() = fmt::format(
        "[&, score_gradients = {}](Index row, Index key, float x) {{ score_gradients.set({}, x); "
        "}}",
        array, place);
  }
  return listed(functions);
}

void add_attention(Plan& plan, const ir::Launch& launch) {
  if (try_fused_attention(plan, launch) || try_tiled_attention(plan, launch)) return;
  const bool forward = launch.op == ir::Op::Attention;
  std::vector<Heads> operands, results;
  for (const size_t index : {ir::Query, ir::Key, ir::ValueHeads, ir::OutputGradient}) {
    if (index < launch.inputs.size())
      add_copy(plan, launch.inputs[index], operands.emplace_back(plan, launch.inputs[index]).whole);
  }
  for (size_t i = 0; i < std::min(launch.outputs.size(), ir::kBiasGradient); ++i)
    results.emplace_back(plan, launch.outputs[i]);
  const View& all = operands[ir::Query].joined;
  const int64_t heads = all.shape[0], queries = all.shape[1],
                keys = operands[ir::Key].joined.shape[1];
  const Shape shape{
      std::clamp<int64_t>(plan.context.options.most_scores / (queries * keys), 1, heads), queries,
      keys};
  // Scratch for S, P, dP and dS. In float32, P overwrites S and dS overwrites dP.
  std::array<View, 4> room;
  for (size_t i = 0; i < room.size(); ++i) {
    // The loss scale does not check these for overflow, so they are never float16.
    const DType dtype = i % 2 == 1 && all.dtype == DType::BFloat16 ? all.dtype : DType::Float32;
    room[i] = forward && i >= 2                       ? room[i - 2]
              : i % 2 == 1 && dtype == DType::Float32 ? room[i - 1]
                                                      : plan.scratch(dense_view(dtype, shape));
  }
  for (int64_t first = 0; first < heads; first += shape[0]) {
    const int64_t count = std::min(shape[0], heads - first);
    const auto some = [&](const Heads& each) { return sliced(each.joined, 0, first, count); };
    for (View& view : room) view.shape[0] = count;
    const auto& [scores, probabilities, arriving, score_gradients] = room;
    const View query = some(operands[ir::Query]), key = some(operands[ir::Key]);
    const View value = some(operands[ir::ValueHeads]), gradient = some(operands.back());
    add_gemm_into(plan, query, transposed(key), scores);
    if (!forward) add_gemm_into(plan, gradient, transposed(value), arriving);
    add_masked_softmax(plan, launch, first, room);
    if (forward) {
      add_gemm_into(plan, probabilities, value, some(results[0]));
      continue;
    }
    // dQ = dS K, dK = dS^T Q, and dV = P^T dO.
    add_gemm_into(plan, score_gradients, key, some(results[ir::Query]));
    add_gemm_into(plan, transposed(score_gradients), query, some(results[ir::Key]));
    add_gemm_into(plan, transposed(probabilities), gradient, some(results[ir::ValueHeads]));
  }
  for (size_t i = 0; i < results.size(); ++i) add_copy(plan, results[i].whole, launch.outputs[i]);
}

}  // namespace onnxgrad::cuda
