// What a model and its trainers share.
#pragma once

#include <atomic>
#include <mutex>

#include "core/fail.hpp"
#include "onnx/edit/columns.hpp"
#include "onnx/edit/head.hpp"
#include "onnx/edit/lora.hpp"
#include "onnxgrad/model.hpp"
#include "runtime/program_cache.hpp"

namespace onnxgrad {

class ModelFolder;
class Replicas;

struct Model::State {
  State(std::string name, onnx::ModelProto parsed, const LoadOptions& options);

  /// Runs `work` under the model's mutex, and puts the file's name in front of any error.
  template <class Work>
  decltype(auto) use(Work&& work) {
    const std::lock_guard lock(mutex);
    return source.empty() ? work() : within(source, work);
  }

  /// The graph inputs that `outputs` depend on. Refuses unknown names and unsupported operators.
  std::vector<const ValueInfo*> inputs_for(const std::vector<std::string>& outputs) const;
  /// Makes a float constant a weight, if it is not one.
  const onnx::Weight& weight_named(const std::string& name,
                                   const std::vector<std::string>& readers = {});

  /// Holds a weight in that type.
  void store_as(const onnx::Weight& weight, DType dtype, MaxMemory max_memory);
  /// The weight's memory, in a type that `value` loses nothing in.
  const Tensor& storage_for(const onnx::Weight& weight, const Tensor& value, MaxMemory max_memory);
  /// Runs `work`, which writes weights outside a step. If those are sharded, all replicas do.
  void overwrite(const std::function<void()>& work) const;
  /// All weights and constants, for a MemoryBound.
  std::vector<Tensor> stored_tensors() const;
  /// Frees the memory that writing the model, or a checkpoint, needs.
  void make_room_for_writing(const MemoryBound& bound);

  void replace_head(const onnx::NewHead& wanted);
  /// As onnx::encode_columns. A new first layer outdates trainers, as a new head does.
  int64_t encode_columns(const onnx::ColumnEncodings& columns, uint64_t seed);
  /// Copies the graph's declarations to `inputs`.
  void follow_inputs();
  /// Removes those that `is_unwanted` holds for.
  void remove_adapters(const std::function<bool(const onnx::Adapter&)>& is_unwanted);
  /// Returns a function that undoes all later edits of the graph.
  std::function<void()> snapshot();

  /// Changes when compiled programs are no longer right.
  uint64_t revision() const;

  std::string source;
  std::shared_ptr<ModelFolder> folder;  // Null unless it was loaded from a path.
  LoadOptions loaded_with;
  const std::string& task = loaded_with.task;
  ConvOptions conv;
  std::shared_ptr<const Device> gpu;  // Null for the CPU.
  const Device& device;
  onnx::ModelProto proto;
  onnx::Weights weights;
  std::vector<ValueInfo> inputs;
  std::string batch_name;  // Of the inputs' axis that holds the samples, if one is named so.
  Arena arena;
  ProgramCache programs;
  std::vector<onnx::Adapter> adapters;
  std::vector<std::string> head;  // The names of a replaced head's weights.
  std::optional<onnx::NewHead> new_head;
  /// Until `fit` has seen them: the data of the last `fit_head`, and what to say of a head from it.
  std::pair<std::filesystem::path, std::string> fitted_to;
  std::filesystem::path
      last_checkpoint;  // The one that any of its trainers last saved or restored.
  uint64_t heads = 0;   // How often the head was replaced.
  uint64_t edits = 0;   // Counts changes to the graph, or to which of its constants are weights.
  uint64_t sets = 0;    // How often a caller has set weights.
  uint64_t runs = 0;    // Keys the random values of `run`.
  std::atomic<Replicas*> sharded_among = nullptr;  // Once a trainer has sharded its weights.
  /// Caches `inputs_for` for the latest run, since its walk over all nodes can take as long as the
  /// run itself.
  struct Needs {
    std::vector<std::string> outputs;
    uint64_t revision = 0;
    std::vector<const ValueInfo*> inputs;
  } latest_needs;
  std::mutex mutex;
};

}  // namespace onnxgrad
