// An ONNX model and its weights.
#pragma once

#include <filesystem>

#include "onnxgrad/conv_options.hpp"
#include "onnxgrad/data.hpp"
#include "onnxgrad/options.hpp"
#include "onnxgrad/predictions.hpp"
#include "onnxgrad/tokenizer.hpp"
#include "onnxgrad/value_info.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

struct LoadOptions {
  std::string device = "cpu";
  ConvOptions conv{};
  bool tf32 = false;
  std::vector<std::string> class_names{};
  std::string task = "auto";
  std::optional<size_t> max_memory{};

  template <class Schema>
  void describe(Schema& schema) {
    schema.topic(OptionTopic::Loading);
    schema.add("device", device, "cpu, cuda, or such as cuda:1.");
    schema.add("tf32", tf32,
               "Let a GPU round the float32 operands of matmuls and convolutions to 11 bits.");
    schema.add("class_names", class_names, "The class of each output, where the file does not say.",
               {.takes_commas = true});
    schema.add("task", task, "What the model is to do, where it or its data would mislead.",
               {.choices = {"auto", "language-model", "seq2seq", "embedding", "classification",
                            "multi-label", "regression", "segmentation", "detection"}});
    schema.add("max_memory", max_memory,
               "The most memory for the whole process, such as 6GiB. By default, what the machine "
               "or its cgroup has free.");
  }
};

/// `describe` says what the members without a comment mean.
struct GenerateOptions {
  int64_t max_tokens = 256;
  double temperature = 0;
  std::optional<int64_t> top_k{};
  double top_p = 1;
  uint64_t seed = 0;
  /// Gets each piece of the reply as it is made. It can end the reply by throwing.
  std::function<void(std::string_view)> on_text{};

  template <class Schema>
  void describe(Schema& schema) {
    schema.topic(OptionTopic::Generating);
    schema.add("max_tokens", max_tokens, "The most tokens of the reply.", {.least = 0});
    schema.add("temperature", temperature,
               "Above 0, tokens are sampled, and else the likeliest is taken.", {.least = 0});
    schema.add("top_k", top_k, "Sample only from this many of the likeliest tokens.", {.least = 1});
    schema.add("top_p", top_p,
               "Sample only from the likeliest tokens whose probabilities add up to this.",
               {.most = 1, .above = 0});
    schema.add("seed", seed, "Fixes the sampling.");
  }
};

/// What `onnxgrad inspect` shows.
struct Inspection {
  struct Entry {
    std::string name;
    DType dtype;
    Shape shape;
  };
  std::map<std::string, int64_t> opsets, operators;
  std::vector<Entry> parameters, statistics;
  std::vector<std::pair<std::string, std::string>> not_trained;  // Each name, and the reason.
  std::vector<std::string> unsupported, notes;
  std::vector<std::string> obstacles;  // To training. If there are none, it can be trained.
};

/// A handle: copies are the same model. Calls from several threads take turns.
class Model {
 public:
  /// The graph's inputs, without those that are also initializers.
  const std::vector<ValueInfo>& inputs() const;
  const std::vector<ValueInfo>& outputs() const;

  /// In the file's order.
  std::vector<std::string> parameter_names() const;
  /// The parameters, the running statistics and any LoRA adapters.
  std::vector<std::string> state_names() const;
  /// A copy, in the file's shape. A bf16/fp16 weight comes as float32.
  Tensor get(const std::string& name) const;
  /// Replaces all of `values`, or none.
  void set(const Tensors& values);

  /// Runs the graph exactly as the file says. `outputs` may name any tensors.
  Tensors run(const Tensors& inputs, const std::vector<std::string>& outputs = {});
  /// The gradients of `run` for the float inputs and initializers in `wrt`, by default the
  /// parameters, when `output_gradients` arrive at its tensors.
  Tensors vjp(const Tensors& inputs, const Tensors& output_gradients,
              const std::vector<std::string>& wrt = {});

  /// Makes one weight of two that are equal, or each other's transpose. `copy` is then computed
  /// from `kept`.
  void tie(const std::string& kept, const std::string& copy);

  /// Gives the last layer before the first float output new weights, for that many classes, or
  /// puts a pooled head on a backbone. Earlier trainers of the model then refuse to run.
  void replace_head(int64_t classes, uint64_t seed = 0);

  /// The classes in the order of the outputs, if the file names them or it was trained on named
  /// classes.
  std::vector<std::string> class_names() const;
  /// Gives it a new head if it is a backbone, or if the data names classes that the head is not
  /// for. Classes that stay keep their weights. Returns the number of outputs if so, and else 0.
  int64_t fit_head(const Dataset& data, uint64_t seed = 0);
  /// One unshuffled pass over the data, preprocessed as this model expects. If `labels` is given,
  /// the batches hold the labels under that key.
  NextBatch read(const Dataset& data, int64_t batch_size, const std::string& labels = "") const;

  /// From the tokenizer.json beside the model.
  Tokenizer tokenizer() const;
  /// A language model's reply. A text is a user's turn if there is a chat template.
  std::string generate(std::string_view prompt, const GenerateOptions& options = {});
  std::string generate(const std::vector<Message>& messages, const GenerateOptions& options = {});
  /// One for each sample, in order. The data needs no labels, and may also be one image or a plain
  /// folder of them.
  std::vector<Prediction> predict(const Data& data, const PredictOptions& options = {});
  std::vector<Prediction> predict_texts(const std::vector<std::string>& texts,
                                        const PredictOptions& options = {});

  /// Writes the same graph, with the current weights. `path` is a folder if it ends in a slash, or
  /// if the model came from one and it does not end in ".onnx".
  void save(const std::filesystem::path& path) const;
  std::string to_bytes() const;
  /// What it was loaded from: the file itself, and then those of its external data.
  std::vector<std::filesystem::path> files() const;

  Inspection inspect() const;
  /// The graph in Graphviz's language.
  std::string to_dot() const;

  struct State;
  explicit Model(std::shared_ptr<State> state) : state_(std::move(state)) {}
  /// For the library's own use.
  State& state() const { return *state_; }

 private:
  std::shared_ptr<State> state_;
};

/// `path` is an .onnx file, or a folder as optimum, onnxruntime-genai or the Hugging Face hub lays
/// it out.
Model load(const std::filesystem::path& path, const LoadOptions& options = {});
Model load_bytes(std::string_view bytes, const LoadOptions& options = {});

/// Wraps a GPU's memory, once the work on CUDA's default stream is done. A model on that GPU reads
/// it where it lies, and any other use copies it to the host. It is never written, and must not
/// change while the tensor lives, so wrap each batch anew.
Tensor borrow_from_gpu(int gpu, DType dtype, const Shape& shape, const Strides& strides, void* data,
                       std::shared_ptr<const void> owner = nullptr);

/// Each operator that can be lowered, and whether a gradient passes through it.
std::map<std::string, bool> operators();

/// The library's version, such as "0.1.0".
const char* version();

}  // namespace onnxgrad
#pragma GCC visibility pop
