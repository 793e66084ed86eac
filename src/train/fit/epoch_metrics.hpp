// Sums loss and accuracy over one pass of the data, for `fit` and `evaluate`. The model's mutex is
// released between batches, for callbacks and other threads.
#pragma once

#include "data/loader.hpp"
#include "tasks/task.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

Totals no_totals(const Trainer::State& state);
Metrics metrics_of(const Trainer::State& state, const Totals& totals);

/// Adds the results of a batch. The caller holds the model's mutex.
void add_results(const std::vector<Tensor>& results, Totals& totals);
/// Runs `work` under the model's mutex, and puts the batch's number in front of any error.
void on_next_batch(Trainer::State& state, const data::Loader& loader, const Totals& totals,
                   const std::function<void()>& work);
void require_batches(const data::Loader& loader, const Totals& totals);

/// Refuses a pass in which no label counted towards the loss.
void require_labels(const Trainer::State& state, const data::Loader& loader, const Totals& totals);

/// Opens the data, and reports the damaged files that it skips. Among replicas it is a collective,
/// which refuses data that is not the same on all.
data::Loader open_loader(const Trainer::State& state, const Data& data, const data::Wanted& wanted,
                         const char* purpose);
/// Prints a line on standard error, on rank 0.
void tell(const Trainer::State& state, const std::string& line);

/// While it lives, the trainer maps labels by the loader's classes, and an automatic loss is chosen
/// from all of the loader's labels instead of one batch's. If the data has a task, it becomes
/// that task's loss, which lasts.
class UsingLabels {
 public:
  UsingLabels(Trainer::State& state, const data::Loader& loader);
  ~UsingLabels();
  UsingLabels(const UsingLabels&) = delete;
  UsingLabels& operator=(const UsingLabels&) = delete;

 private:
  Trainer::State& state_;
};

/// The data's own task if that has no head, and else the one that the loss stands for, which is
/// known after a first batch. It may be null.
const Task* task_in_use(const Trainer::State& state, const data::Samples& samples);
/// The metrics of one pass over `loader`, with those of its task.
Metrics measured(Trainer::State& state, const data::Loader& loader,
                 const std::function<void()>& between_steps, Findings& findings);
/// Evaluates one pass over `loader`, and returns the totals over all replicas.
Totals evaluated(Trainer::State& state, const data::Loader& loader,
                 const std::function<void()>& between_steps, Findings* findings = nullptr);

}  // namespace onnxgrad
