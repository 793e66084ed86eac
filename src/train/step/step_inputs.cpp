// Filling the feed. A language model whose batch has no labels gets them from its input ids here.
#include "train/step/step_inputs.hpp"

#include "core/random.hpp"
#include "train/losses/labels.hpp"
#include "train/text_inputs.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {
namespace {

/// The input that holds token ids, if the output can have logits for each position.
const ValueInfo* token_input_of(const std::vector<ValueInfo>& inputs, const ValueInfo& output) {
  if (output.shape && output.shape->size() != 3) return nullptr;
  for (const char* name : {"decoder_input_ids", "input_ids", ""}) {
    for (const ValueInfo& input : inputs) {
      const bool is_other = input.name.ends_with("mask") || input.name.starts_with("position") ||
                            input.name.starts_with("token_type");
      if (is_integer(input.dtype) && input.name.starts_with(name) && !is_other) return &input;
    }
  }
  return nullptr;
}

}  // namespace

void StepInputs::follow_model() {
  declared.clear();
  loss_inputs_.clear();
  for (const ValueInfo* input : state_.model.inputs_for(state_.objective.reads()))
    declared.push_back(*input);
  for (const ValueInfo& input : declared) loss_inputs_.push_back(&input);
  const LossTerm* judged = state_.objective.judged();
  token_input_ = judged != nullptr && judged->finds_shift() && !state_.has_old_defaults
                     ? token_input_of(declared, judged->output())
                     : nullptr;
}

std::vector<std::string> StepInputs::outputs_read() const {
  std::vector<std::string> outputs;
  if (has_loss) outputs = state_.objective.reads();
  for (const auto& entry : *output_gradients) outputs.push_back(entry.first);
  return outputs;
}

const Tensor& StepInputs::schedule() {
  auto* const numbers = schedule_.data<double>();
  numbers[0] = state_.lr.after(state_.steps);
  numbers[1] = state_.lr.share_after(state_.steps);
  numbers[2] = static_cast<double>(state_.steps_remembered + 1);
  constexpr uint64_t kRoundingStream = 0x5B16;
  numbers[3] =
      static_cast<double>(random_bits(state_.options.seed ^ kRoundingStream, state_.steps) >> 12);
  return schedule_;
}

const Tensor& StepInputs::labels_in(const Tensors& batch, const std::string& key) {
  const auto array = [&](std::string_view name) {
    const auto found = batch.find(name);
    return found != batch.end() ? found->second : Tensor();
  };
  if (const LossTerm* judged = state_.objective.judged();
      token_input_ != nullptr && key == judged->keys()[0]) {
    const Tensor ids = array(token_input_->name);
    const bool decodes = token_input_->name.starts_with("decoder");
    const Tensor& next = next_tokens_ = next_token_labels(
        ids, array(key), array(decodes ? "decoder_attention_mask" : "attention_mask"),
        judged->ignore_index());
    const auto& shape = judged->output().shape;
    // An axis holds a vocabulary only if it is larger than every token id. That rules out an
    // encoder's features and a tagger's classes.
    const auto holds_tokens = [&](int axis) {
      const auto* size = shape ? std::get_if<int64_t>(&(*shape)[axis]) : nullptr;
      return size == nullptr ? axis == 2
                             : std::ranges::max(ids.to_vector<int64_t>()) < *size &&
                                   (axis == 2 || *size != ids.shape()[1]);
    };
    predicts_next_token = next.size() > 0 && next.defined() && (holds_tokens(2) || holds_tokens(1));
    has_made_labels = predicts_next_token && !batch.contains(key);
    if (predicts_next_token) return next;
  }
  if (!batch.contains(key))
    fail("the labels, \"{}\", are missing: the data has {}", key, names_in(batch, key));
  return batch.at(key);
}

void StepInputs::fill(const Tensors& given) {
  const std::optional<Tensors> completed =
      state_.objective.keys().empty()
          ? std::nullopt
          : with_decoder_inputs(state_.model, given, state_.objective.keys()[0]);
  const Tensors& batch = completed ? *completed : given;
  const Strategy& strategy = *state_.strategy;
  const bool has_gradients = !output_gradients->empty();
  has_loss = !state_.objective.factors().empty() &&
             (!has_gradients || state_.objective.keys().empty() ||
              std::ranges::any_of(state_.objective.keys(),
                                  [&](const std::string& key) { return batch.contains(key); }));
  if (!has_loss && !has_gradients)
    fail("this trainer has no loss, so it can only take steps with output gradients");
  // `kind` is part of the program cache's key, with a letter for each thing that changes the graph.
  // Among replicas, the first micro-batch sets the sums ('='), and later ones add to them ('+').
  const std::array kind{
      static_cast<char>(purpose),
      purpose == Purpose::Step && state_.scaler.counts_after(state_.steps) ? 'c' : ' ',
      strategy.size() > 1 && state_.accumulator.pending > 0 ? '+' : '=',
      state_.is_fitting ? 'f' : ' ', purpose == Purpose::Step && seeks_gradient ? 's' : ' '};
  feed.start({kind.data(), kind.size()});
  if (has_gradients) {
    feed.add_model_inputs(state_.model, state_.model.inputs_for(outputs_read()), batch);
  } else {
    feed.add_model_inputs(state_.model, loss_inputs_, batch);
  }
  uint64_t& stream = *random_key_.data<uint64_t>();
  stream = random_bits(
      state_.options.seed,
      static_cast<uint64_t>(state_.steps) * state_.options.accumulate + state_.accumulator.pending);
  if (!strategy.is_leader()) stream = random_bits(stream, ~uint64_t{0} - strategy.rank());

  key_slot = feed.add("", random_key_);
  feed.add("", schedule());
  for (size_t i = 0; has_loss && i < state_.objective.keys().size(); ++i)
    feed.add(state_.objective.keys()[i], labels_in(batch, state_.objective.keys()[i]));
  for (const auto& [name, gradient] : *output_gradients) feed.add(name, gradient);
  features_slot = lists_slot = std::nullopt;
  if (!features.empty() && batch.contains(features[0])) {
    features_slot = feed.tensors().size();
    for (const std::string& name : features) feed.add(name, batch.at(name));
  } else if (state_.is_fitting && purpose == Purpose::Step &&
             independence != Independence::Unknown) {
    list_tokens(batch);
  }
}

void StepInputs::list_tokens(const Tensors& batch) {
  const auto ids = batch.find("input_ids"), mask = batch.find("attention_mask");
  if (!feed.slot_of("input_ids") || ids->second.rank() != 2 || ids->second.shape()[1] < 2) return;
  const LossTerm* judged = state_.objective.judged();
  const Tensor labels = state_.objective.factors().size() == 1 && judged != nullptr &&
                                judged->loss().name == "cross_entropy" &&
                                judged->loss().options.integer("shift") == 0
                            ? feed.tensors()[key_slot + 2]
                            : Tensor();
  const bool labels_tokens = labels.defined() && labels.shape() == ids->second.shape();
  lists_slot = feed.tensors().size();
  add_token_lists(feed, independence, ids->second, mask != batch.end() ? mask->second : Tensor(),
                  labels_tokens ? labels : Tensor(), labels_tokens ? judged->ignore_index() : 0);
}

}  // namespace onnxgrad
