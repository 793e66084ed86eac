// The C++ face, and that a step allocates nothing.
#include <atomic>
#include <cstdlib>

#include "onnxgrad/onnxgrad.hpp"
#include "support.hpp"
#include "train/model_state.hpp"

namespace {

std::atomic<int64_t> allocations = 0;

}  // namespace

// The sanitizer brings its own. Every Tensor has a shared_ptr, so this also sees their memory.
#ifndef __SANITIZE_ADDRESS__
void* operator new(size_t bytes) {
  ++allocations;
  void* block = std::malloc(bytes);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t /*bytes*/) noexcept { std::free(block); }
#endif

namespace onnxgrad::testing {
namespace {

Model small_network(std::mt19937& generator) {
  onnx::ModelProto proto;
  proto.opsets[""] = 17;
  proto.graph.inputs = {{"x", DType::Float32, {}}};
  proto.graph.outputs = {{"logits", DType::Float32, {}}};
  proto.graph.nodes = {onnx::make_node("Conv", {"x", "filters"}, {"features"}),
                       onnx::make_node("Relu", {"features"}, {"active"}),
                       onnx::make_node("Dropout", {"active"}, {"dropped"}),
                       onnx::make_node("Flatten", {"dropped"}, {"flat"}),
                       onnx::make_node("MatMul", {"flat", "head"}, {"logits"})};
  for (const auto& [name, shape] :
       {std::pair<std::string, Shape>("filters", {8, 3, 3, 3}), {"head", {288, 4}}}) {
    auto tensor = std::make_shared<onnx::TensorProto>();
    tensor->name = name;
    tensor->dtype = DType::Float32;
    tensor->tensor = random_tensor(generator, shape, -0.1, 0.1);
    proto.graph.initializers.push_back(tensor);
  }
  return Model(std::make_shared<Model::State>("", proto, LoadOptions()));
}

Tensors small_batch(std::mt19937& generator) {
  return {{"x", random_tensor(generator, {4, 3, 8, 8})},
          {"labels", Tensor::from<int64_t>({4}, {0, 1, 2, 3})}};
}

TEST(Trainer, LearnsABatch) {
  std::mt19937 generator(0);
  Trainer trainer(small_network(generator),
                  {.loss = CrossEntropy{}, .optimizer = AdamW{.lr = 1e-2}});
  const Tensors batch = small_batch(generator);
  EXPECT_EQ(trainer.fit(batch, {.epochs = 30, .progress = false}).size(), 30);
  EXPECT_EQ(trainer.evaluate(batch).at("accuracy"), 1);
  EXPECT_EQ(trainer.steps(), 30);
}

TEST(Trainer, AStepAllocatesNothing) {
  std::mt19937 generator(0);
  Trainer trainer(small_network(generator));
  const Tensors batch = small_batch(generator);
  trainer.step(batch);
  const int64_t before = allocations;
  if (before == 0) GTEST_SKIP() << "allocations are not counted in this build";
  for (int step = 0; step < 3; ++step) trainer.step(batch);
  EXPECT_EQ(allocations, before);
}

}  // namespace
}  // namespace onnxgrad::testing
