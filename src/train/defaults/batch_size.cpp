// The size of a sample comes from lowering the model on a few.
#include "train/defaults/batch_size.hpp"

namespace onnxgrad {
namespace {

constexpr int64_t kUsualBatch = 64, kBatchesPerEpoch = 32, kActivationBudget = int64_t{2} << 30;

}  // namespace

int64_t choose_batch_size(Trainer::State& state, const data::Loader& loader, bool suits_amount) {
  if (!loader.batch_count()) return kUsualBatch;
  const Tensors probe = loader.sample(2);
  return state.model.use([&] {
    const bool has_statistics =
        std::ranges::count(state.model.weights.all(), onnx::Weight::Statistic,
                           &onnx::Weight::kind) != 0;
    // The contrastive loss needs partners within a batch, and a batch norm needs statistics.
    const bool is_by_sample = state.objective.judged() != nullptr || state.objective.keys().empty();
    const int64_t wanted =
        suits_amount && is_by_sample
            ? std::clamp<int64_t>(power_of_two_below(loader.size() / kBatchesPerEpoch),
                                  has_statistics ? 16 : 8, kUsualBatch)
            : kUsualBatch;
    try {
      return std::min(wanted,
                      power_of_two_below(kActivationBudget /
                                         std::max<int64_t>(state.bytes_per_sample(probe), 1)));
    } catch (const Error&) {
      // The file may take only the size that it declares. Any other fault shows at the first batch.
      const auto& shape = state.model.inputs.empty() ? std::nullopt : state.model.inputs[0].shape;
      const auto* fixed = shape && !shape->empty() ? std::get_if<int64_t>(shape->data()) : nullptr;
      return fixed != nullptr && *fixed > 0 ? *fixed : wanted;
    }
  });
}

}  // namespace onnxgrad
