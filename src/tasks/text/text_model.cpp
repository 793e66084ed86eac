// The kind follows from the graph, so no architecture is known by name.
#include "tasks/text/text_model.hpp"

#include "core/shape.hpp"
#include "data/text/chats.hpp"
#include "onnx/edit/editing.hpp"
#include "onnx/edit/encoder_decoder.hpp"
#include "train/preprocessing.hpp"
#include "train/text_inputs.hpp"

namespace onnxgrad {
namespace {

const ModelFolder& folder_of(const Model::State& model) {
  if (!takes_tokens(model)) fail("text needs a model with the input \"input_ids\"");
  if (declares(model.inputs, onnx::kEncoderOutput))
    fail("the model is a decoder without its encoder: name the folder that holds both");
  if (!model.folder) fail("text needs a tokenizer, so load the model from its folder");
  return *model.folder;
}

}  // namespace

bool takes_tokens(const Model::State& model) { return declares(model.inputs, "input_ids"); }

TextModel::TextModel(Model::State& state)
    : model(state),
      handle(folder_of(state).tokenizer()),
      tokenizer(handle.state()),
      settings(state.folder->settings()) {
  const ValueInfo& ids = *std::ranges::find(model.inputs, "input_ids", &ValueInfo::name);
  if (ids.shape && ids.shape->size() == 2 && std::holds_alternative<int64_t>(ids.shape->back()))
    padding.fixed_length = std::get<int64_t>(ids.shape->back());
  padding.id = tokenizer.special_id("pad_token").value_or(settings.pad_id.value_or(0));
  positions = padding.fixed_length ? padding.fixed_length
              : settings.positions ? settings.positions
                                   : tokenizer.max_length;
  for (const auto id : {data::end_of_turn(tokenizer), tokenizer.special_id("eos_token")}) {
    if (id) end_ids.push_back(*id);
  }
  end_ids.insert(end_ids.end(), settings.end_ids.begin(), settings.end_ids.end());

  model.use([&] {
    const std::vector<ValueInfo>& all = model.proto.graph.outputs;
    const auto first = std::ranges::find_if(all, is_float, &ValueInfo::dtype);
    if (first == all.end()) fail("it has no float output");
    output = first->name;
    const ir::Evaluator& evaluator = evaluator_on(model.device.host());
    if (declares(model.inputs, "decoder_input_ids")) {
      kind = EncoderDecoder;
    } else if (const auto features = onnx::features_of(model.proto, model.weights, evaluator)) {
      is_pooled = !features->has_positions;
      // optimum's export for sentence-transformers has that library's pooling in the graph.
      if (declares(all, "sentence_embedding"))
        std::tie(output, is_pooled) = std::pair("sentence_embedding", true);
    } else if ((first->shape
                    ? first->shape->size()
                    : onnx::example_shape(model.proto, model.weights, output, evaluator).size()) ==
               2) {
      kind = Classifier;
      outputs = outputs_per_sample(model, output);
    } else {
      kind = Decoder;
    }
  });
  if (kind != Decoder && !declares(model.inputs, "attention_mask"))
    fail("the model has no input \"attention_mask\", so padding would change its results");
}

const char* TextModel::description() const {
  return std::array{"a language model", "an encoder with a decoder", "an encoder",
                    "a classifier"}[kind];
}

int64_t TextModel::max_length(std::optional<int64_t> given, int64_t usual) const {
  if (given && positions && *given > *positions)
    fail("--max-length is {}, but the model takes at most {} tokens", *given, *positions);
  return given.value_or(std::min(usual, positions.value_or(usual)));
}

data::Encoding TextModel::encode(std::string_view text, std::optional<std::string_view> pair,
                                 int64_t max_length) const {
  const data::TokenizerPipeline& pipeline = tokenizer.pipeline;
  data::Encoding encoding = pipeline.with_special_tokens(
      pipeline.tokenize(text), pair ? std::optional(pipeline.tokenize(*pair)) : std::nullopt,
      max_length);
  if (encoding.ids.empty()) fail("the text is empty");
  return encoding;
}

std::vector<int64_t> TextModel::encode_start(std::string_view text) const {
  const std::vector<int64_t> plain = tokenizer.pipeline.tokenize(text);
  std::vector<int64_t> ids = tokenizer.pipeline.with_special_tokens(plain).ids;
  if (!plain.empty() && ids.back() != plain.back()) ids.pop_back();
  return ids;
}

}  // namespace onnxgrad
