// When and where a call of `fit` saves its checkpoints, so that no run overwrites another.
#pragma once

#include "train/trainer_state.hpp"

namespace onnxgrad {

class RunSaver {
 public:
  /// Refuses paths that cannot be written, or that lead to an input.
  RunSaver(Trainer& trainer, Trainer::State& state, const Data& data, const FitOptions& options);

  /// Restores the checkpoint, if the options ask for that and there is one.
  void resume();
  /// Does nothing without `options.checkpoint`.
  void save();
  /// Saves a run that has ended early. A model that has diverged does not overwrite a good
  /// checkpoint of the same run.
  void save_early(bool has_diverged);
  /// After a completed run, removes its file at `options.rescue`, which is no longer needed.
  void finish() const;

 private:
  void write();

  Trainer& trainer_;
  Trainer::State& state_;
  const FitOptions& options_;
  std::filesystem::path path_;
  bool is_own_ = false;  // Whether the file at `path_` is of this run.
};

}  // namespace onnxgrad
