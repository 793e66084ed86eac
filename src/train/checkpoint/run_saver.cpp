// RunSaver. Among replicas, only rank 0 touches files.
#include "train/checkpoint/run_saver.hpp"

#include "core/platform/files.hpp"
#include "data/loader.hpp"
#include "train/fit/epoch_metrics.hpp"

namespace onnxgrad {

RunSaver::RunSaver(Trainer& trainer, Trainer::State& state, const Data& data,
                   const FitOptions& options)
    : trainer_(trainer),
      state_(state),
      options_(options),
      path_(options.checkpoint.empty() ? options.rescue : options.checkpoint) {
  if (options.resume && path_.empty()) fail("resume needs a checkpoint's path");
  if (options.checkpoint_every && options.checkpoint.empty())
    fail("checkpoint_every needs a checkpoint's path");
  std::vector<std::filesystem::path> others;
  for (const auto& file :
       {data::dataset_of(data),
        options.validation ? data::dataset_of(*options.validation) : std::nullopt}) {
    if (file) others.push_back(file->path);
  }
  const std::lock_guard lock(state.model.mutex);
  for (const auto& [what, path] :
       {std::pair("the checkpoint", path_), {"the report", options.report}}) {
    for (const std::filesystem::path& other : others) {
      if (is_same_file(other, path)) fail("{}: {} needs a file of its own", path.string(), what);
    }
    others.push_back(path);
    onnx::refuse_overwriting_model(state.model.proto, path, what);
    // Try the path here, so that an unwritable one fails before an epoch is spent.
    if (!path.empty() && state.strategy->is_leader()) const AtomicFile trial(path);
  }
  is_own_ = is_same_file(state.checkpoint_file, path_);
}

void RunSaver::resume() {
  if (!options_.resume) return;
  std::error_code ignored;
  const char* is_there = state_.strategy->is_leader() && exists(path_, ignored) ? "yes" : "";
  if (state_.strategy->gather("resuming", is_there)[0].empty()) return;
  trainer_.restore(path_);
  is_own_ = true;
}

void RunSaver::write() {
  std::error_code error;
  if (!is_own_ && state_.strategy->is_leader() && exists(path_, error)) {
    const std::filesystem::path kept = free_name_like(path_);
    std::filesystem::rename(path_, kept, error);
    if (error) fail("{}: cannot move it out of the way: {}", path_.string(), error.message());
    tell(state_,
         fmt::format("{} was from another run, and is kept as {}", path_.string(), kept.string()));
  }
  is_own_ = true;
  trainer_.save(path_);
}

void RunSaver::save() {
  if (!options_.checkpoint.empty()) state_.strategy->together("a checkpoint", [&] { write(); });
}

void RunSaver::save_early(bool has_diverged) {
  if (path_.empty()) return;
  std::error_code ignored;
  const bool is_spread_out = state_.model.use([&] { return state_.strategy->is_spread(); });
  // Replicas must agree on whether to pool their state, and only rank 0 knows of files.
  const bool has_sound_file = is_own_ && (is_spread_out || exists(path_, ignored));
  if (!has_diverged || !has_sound_file)
    is_spread_out ? state_.strategy->together("a checkpoint", [&] { write(); }) : write();
  if (options_.on_rescue) options_.on_rescue(path_);
}

void RunSaver::finish() const {
  std::error_code ignored;
  if (options_.checkpoint.empty() && is_own_ && state_.strategy->is_leader())
    std::filesystem::remove(path_, ignored);
}

}  // namespace onnxgrad
