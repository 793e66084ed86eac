// The C++ face, and that a step allocates nothing.
#include <atomic>
#include <cstdlib>
#include <future>

#include "onnxgrad/onnxgrad.hpp"
#include "support.hpp"

namespace {

std::atomic<int64_t> allocations = 0;

}  // namespace

// The sanitizer brings its own. Every Tensor has a shared_ptr, so this also sees their memory.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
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
  Builder builder;
  const auto weight = [&](const std::string& name, const Shape& shape) {
    return builder.initializer(name, random_tensor(generator, shape, -0.1, 0.1));
  };
  Symbol x = call("Conv", {builder.input("x", DType::Float32, {"batch", 3, 8, 8}),
                           weight("filters", {8, 3, 3, 3})});
  for (const char* op : {"Relu", "Dropout", "Flatten"}) x = call(op, {x});
  builder.output("logits", call("MatMul", {x, weight("head", {288, 4})}), {"batch", 4});
  return builder.build();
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

TEST(Trainer, SeparateModelsTrainOnSeparateThreads) {
  const auto train = [](int seed) {
    std::mt19937 generator(seed);
    Trainer trainer(small_network(generator));
    const Tensors data{{"x", random_tensor(generator, {600, 3, 8, 8})},
                       {"labels", Tensor::zeros(DType::Int64, {600})}};
    trainer.fit(data, {.epochs = 2, .batch_size = 256, .progress = false, .validation_share = 0.1});
    return trainer.export_bytes();
  };
  std::vector<std::future<std::string>> runs;
  for (int seed = 0; seed < 4; ++seed) runs.push_back(std::async(std::launch::async, train, seed));
  for (int seed = 0; seed < 4; ++seed) EXPECT_TRUE(runs[seed].get() == train(seed));
}

TEST(Trainer, CallsOnOneModelTakeTurns) {
  std::mt19937 generator(0);
  Trainer trainer(small_network(generator));
  const Tensors batch = small_batch(generator);
  const auto work = [&] {
    for (int step = 0; step < 10; ++step) {
      trainer.step(batch);
      trainer.evaluate(batch);
      trainer.model().run({{"x", batch.at("x")}});
      trainer.save_bytes();
    }
  };
  auto other = std::async(std::launch::async, work);
  work();
  other.get();
  EXPECT_EQ(trainer.steps(), 20);
}

TEST(Trainer, AStepAllocatesNothing) {
  std::mt19937 generator(0);
  const Tensors batch = small_batch(generator);
  for (const Precision precision :
       {Precision::Fp32, Precision::Bf16, Precision::Fp16, Precision::Fp8}) {
    Trainer trainer(small_network(generator), {.precision = precision});
    trainer.step(batch);
    const int64_t before = allocations;
    if (before == 0) GTEST_SKIP() << "allocations are not counted in this build";
    for (int step = 0; step < 3; ++step) trainer.step(batch);
    EXPECT_EQ(allocations, before);
  }
}

}  // namespace
}  // namespace onnxgrad::testing
