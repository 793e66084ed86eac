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

/// Among replicas, it meets, and refuses data that is not the same on all.
data::Loader open_loader(const Trainer::State& state, const Data& data, const data::Wanted& wanted,
                         int64_t batch_size, const char* purpose);

/// Of all replicas.
Totals evaluated(Trainer::State& state, const data::Loader& loader,
                 const std::function<void()>& between_steps, Confusion* confusion = nullptr);

}  // namespace onnxgrad
