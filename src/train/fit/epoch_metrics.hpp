// Adding up a pass over data. The model is free between batches, for callbacks and other threads.
#pragma once

#include "data/loader.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {

Totals no_totals(const Trainer::State& state);
Metrics metrics_of(const Trainer::State& state, const Totals& totals,
                   const std::string& prefix = "");

/// Adds the results of a batch. The caller holds the model's mutex.
void add_results(const std::vector<Tensor>& results, Totals& totals,
                 Confusion* confusion = nullptr);
/// Runs `work` as the model's user, and names the next batch in any error.
void on_next_batch(Trainer::State& state, const data::Loader& loader, const Totals& totals,
                   const std::function<void()>& work);
void require_batches(const data::Loader& loader, const Totals& totals);

/// Refuses a pass in which the loss had nothing to be a mean over.
void require_labels(const Trainer::State& state, const data::Loader& loader, const Totals& totals);

/// Names the damaged files that it skips. Among replicas, it meets, and refuses data that is not
/// the same on all.
data::Loader open_loader(const Trainer::State& state, const Data& data, const data::Wanted& wanted,
                         const char* purpose);
/// Prints a line on standard error, on rank 0.
void tell(const Trainer::State& state, const std::string& line);

/// While it lives, the trainer takes labels as the loader's classes say, and an automatic loss goes
/// by all of the loader's labels.
class UsingLabels {
 public:
  UsingLabels(Trainer::State& state, const data::Loader& loader);
  ~UsingLabels();
  UsingLabels(const UsingLabels&) = delete;
  UsingLabels& operator=(const UsingLabels&) = delete;

 private:
  Trainer::State& state_;
};

/// Of all replicas.
Totals evaluated(Trainer::State& state, const data::Loader& loader,
                 const std::function<void()>& between_steps, Confusion* confusion = nullptr);

}  // namespace onnxgrad
