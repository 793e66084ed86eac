// The C interface.
#include <atomic>
#include <thread>

#include "onnxgrad/onnxgrad.h"
#include "onnxgrad/onnxgrad.hpp"
#include "support.hpp"

namespace onnxgrad::testing {
namespace {

/// Releases what a call gave it.
template <class Handle, void (*kRelease)(Handle*)>
struct Owned {
  Handle* handle = nullptr;
  Owned() = default;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() { kRelease(handle); }
  Handle** place() {
    kRelease(handle);
    return &handle;
  }
  operator Handle*() const { return handle; }  // NOLINT(google-explicit-constructor)
};
using CModel = Owned<onnxgrad_model, onnxgrad_model_release>;
using CTrainer = Owned<onnxgrad_trainer, onnxgrad_trainer_release>;
using CTensors = Owned<onnxgrad_tensors, onnxgrad_tensors_release>;
using COptions = Owned<onnxgrad_options, onnxgrad_options_release>;
using CBytes = Owned<onnxgrad_bytes, onnxgrad_bytes_release>;

std::string message(onnxgrad_error* error) {
  std::string text = onnxgrad_error_message(error);
  onnxgrad_error_release(error);
  return text;
}

#define OK(call) ASSERT_EQ(message(call), "")
#define REFUSED(call, part) EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, message(call))

std::vector<float> floats_in(const onnxgrad_tensors* tensors, const char* name) {
  const void* data = nullptr;
  size_t bytes = 0;
  EXPECT_EQ(message(onnxgrad_tensors_get(tensors, name, nullptr, nullptr, nullptr, &data, &bytes)),
            "");
  return {static_cast<const float*>(data), static_cast<const float*>(data) + bytes / 4};
}

/// y = x w, with w = [1, 2], on one sample x = [3, 4] whose label is 10.
class CInterface : public ::testing::Test {
 protected:
  void SetUp() override {
    Builder builder;
    const Symbol w = builder.initializer("w", Tensor::from<float>({2, 1}, {1, 2}));
    builder.output("y", call("MatMul", {builder.input("x", DType::Float32, {"n", 2}), w}),
                   {"n", 1});
    const std::string bytes = builder.build().to_bytes();
    OK(onnxgrad_model_load_bytes(bytes.data(), bytes.size(), nullptr, model.place()));
    OK(onnxgrad_tensors_create(batch.place()));
    put(batch, "x", {1, 2}, {3, 4});
    put(batch, "labels", {1, 1}, {10});
    OK(onnxgrad_data_from_tensors(batch, data.place()));
    choose({{"loss", "mse"}, {"optimizer", "sgd"}, {"lr", "0.015625"}, {"momentum", "0.5"}});
    OK(onnxgrad_trainer_create(model, options, trainer.place()));
  }
  static void put(onnxgrad_tensors* tensors, const char* name, const Shape& shape,
                  const std::vector<float>& values) {
    OK(onnxgrad_tensors_set(tensors, name, ONNXGRAD_FLOAT32, shape.data(), shape.size(),
                            values.data(), 4 * values.size()));
  }
  void choose(const std::map<std::string, std::string>& entries) {
    OK(onnxgrad_options_create(options.place()));
    for (const auto& [key, value] : entries)
      OK(onnxgrad_options_set(options, key.c_str(), value.c_str()));
  }
  std::vector<float> weights() {
    EXPECT_EQ(message(onnxgrad_model_get(model, nullptr, 0, result.place())), "");
    return floats_in(result, "w");
  }

  CModel model;
  CTrainer trainer;
  CTensors batch, result;
  COptions options;
  Owned<onnxgrad_data, onnxgrad_data_release> data;
  double number = 0;
};

TEST_F(CInterface, TakesAStep) {
  OK(onnxgrad_trainer_gradients(trainer, batch, nullptr, result.place()));
  EXPECT_EQ(floats_in(result, "w"), (std::vector<float>{6, 8}));
  OK(onnxgrad_trainer_step(trainer, batch, nullptr, &number));
  EXPECT_EQ(number, 1);
  EXPECT_EQ(weights(), (std::vector<float>{1 - 6.0F / 64, 2 - 8.0F / 64}));
  OK(onnxgrad_trainer_get(trainer, "steps", &number));
  EXPECT_EQ(number, 1);
  OK(onnxgrad_trainer_set_lr(trainer, 0.5));
  OK(onnxgrad_trainer_get(trainer, "lr", &number));
  EXPECT_EQ(number, 0.5);
}

TEST_F(CInterface, DescribesRunsAndDifferentiatesAModel) {
  Owned<onnxgrad_names, onnxgrad_names_release> names;
  OK(onnxgrad_model_names(model, "parameters", names.place()));
  EXPECT_STREQ(onnxgrad_names_at(names, 0), "w");
  EXPECT_EQ(onnxgrad_names_at(names, 1), nullptr);
  const int64_t* shape = nullptr;
  size_t rank = 0;
  OK(onnxgrad_model_declared(model, "x", nullptr, &shape, &rank));
  EXPECT_EQ(Shape(shape, shape + rank), (Shape{-1, 2}));

  CTensors inputs, other;
  OK(onnxgrad_tensors_create(other.place()));
  put(other, "w", {2, 1}, {5, 6});
  OK(onnxgrad_model_set(model, other));
  OK(onnxgrad_tensors_create(inputs.place()));
  put(inputs, "x", {1, 2}, {3, 4});
  OK(onnxgrad_model_run(model, inputs, nullptr, 0, other.place()));
  EXPECT_EQ(floats_in(other, "y"), std::vector<float>{39});
  const char* wrt = "x";
  OK(onnxgrad_model_vjp(model, inputs, other, &wrt, 1, result.place()));
  EXPECT_EQ(floats_in(result, "x"), (std::vector<float>{5 * 39, 6 * 39}));
}

TEST_F(CInterface, CheckpointsAndExportsThroughMemory) {
  CBytes bytes;
  OK(onnxgrad_trainer_step(trainer, batch, nullptr, nullptr));
  OK(onnxgrad_trainer_save_bytes(trainer, bytes.place()));
  OK(onnxgrad_trainer_step(trainer, batch, nullptr, nullptr));
  const std::vector<float> expected = weights();
  const size_t size = onnxgrad_bytes_size(bytes);
  REFUSED(onnxgrad_trainer_restore_bytes(trainer, onnxgrad_bytes_data(bytes), size - 1),
          "cut short");
  OK(onnxgrad_trainer_restore_bytes(trainer, onnxgrad_bytes_data(bytes), size));
  EXPECT_NE(weights(), expected);
  model.place()[0] = nullptr;  // The trainer keeps it alive.
  OK(onnxgrad_trainer_step(trainer, batch, nullptr, nullptr));
  OK(onnxgrad_trainer_export_bytes(trainer, bytes.place()));
  OK(onnxgrad_model_load_bytes(onnxgrad_bytes_data(bytes), onnxgrad_bytes_size(bytes), nullptr,
                               model.place()));
  EXPECT_EQ(weights(), expected);
}

TEST_F(CInterface, FitsAndIsCancelledFromAnotherThread) {
  choose({{"epochs", "1000000000"}, {"quiet", "true"}});
  std::atomic<int> epochs = 0;
  std::thread canceller([&] {
    while (epochs < 3) std::this_thread::yield();
    onnxgrad_trainer_cancel(trainer);
  });
  const auto count = [](const onnxgrad_tensors* /*metrics*/, void* counter) {
    ++*static_cast<std::atomic<int>*>(counter);
  };
  onnxgrad_error* error =
      onnxgrad_trainer_fit(trainer, data, nullptr, options, count, &epochs, nullptr);
  epochs += 3;
  canceller.join();
  EXPECT_EQ(onnxgrad_error_code(error), ONNXGRAD_CANCELLED);
  onnxgrad_error_release(error);

  choose({{"epochs", "50"}, {"quiet", "true"}});
  OK(onnxgrad_trainer_fit(trainer, data, data, options, nullptr, nullptr, result.place()));
  OK(onnxgrad_tensors_number(result, "epoch", &number));
  EXPECT_EQ(number, 50);
  OK(onnxgrad_trainer_evaluate(trainer, data, nullptr, result.place()));
  OK(onnxgrad_tensors_number(result, "loss", &number));
  EXPECT_LT(number, 1e-6);
}

TEST_F(CInterface, TellsOfEachBatchAndTakesBackACancellation) {
  std::vector<double> seen;
  const auto note = [](const onnxgrad_tensors* metrics, void* all) {
    for (const char* name : {"epoch", "epochs", "batch", "batches"})
      OK(onnxgrad_tensors_number(metrics, name,
                                 &static_cast<decltype(seen)*>(all)->emplace_back()));
  };
  choose({{"epochs", "2"}, {"quiet", "true"}});
  OK(onnxgrad_trainer_watch(trainer, note, &seen));
  onnxgrad_trainer_cancel(trainer);
  onnxgrad_trainer_uncancel(trainer);
  OK(onnxgrad_trainer_fit(trainer, data, nullptr, options, nullptr, nullptr, nullptr));
  OK(onnxgrad_trainer_watch(trainer, nullptr, nullptr));
  OK(onnxgrad_trainer_fit(trainer, data, nullptr, options, nullptr, nullptr, nullptr));
  EXPECT_EQ(seen, (std::vector<double>{1, 2, 1, 1, 2, 2, 1, 1}));
}

TEST_F(CInterface, BorrowsMemoryUntilNoHandleNeedsIt) {
  std::vector<float> x{3, 4};
  const Shape shape{1, 2};
  int releases = 0;
  const auto borrow = [&](const void* start, size_t bytes) {
    return onnxgrad_tensors_borrow(
        batch, "x", ONNXGRAD_FLOAT32, shape.data(), 2, start, bytes,
        [](void* count) { ++*static_cast<int*>(count); }, &releases);
  };
  REFUSED(borrow(x.data(), 4), "takes 8 bytes");
  REFUSED(borrow(reinterpret_cast<char*>(x.data()) + 1, 8), "not aligned");
  EXPECT_EQ(std::exchange(releases, 0), 2);
  OK(borrow(x.data(), 8));
  x[1] = 5;
  OK(onnxgrad_trainer_step(trainer, batch, nullptr, &number));
  EXPECT_EQ(number, 9);
  OK(onnxgrad_data_from_tensors(batch, data.place()));
  batch.place()[0] = nullptr;
  EXPECT_EQ(releases, 0);
  data.place()[0] = nullptr;
  trainer.place()[0] = nullptr;  // It holds its last batch.
  EXPECT_EQ(releases, 1);
}

TEST_F(CInterface, NamesEachMistake) {
  REFUSED(onnxgrad_options_set(options, "batchsize", "2"), "Did you mean \"batch_size\"");
  REFUSED(onnxgrad_options_set(options, "batch-size", "2.5"), "batch_size must be a whole");
  COptions falling;
  OK(onnxgrad_options_create(falling.place()));
  OK(onnxgrad_options_set(falling, "step_every", "3"));
  REFUSED(onnxgrad_trainer_create(model, falling, decltype(trainer)().place()),
          "step_every and step_factor need schedule step");
  REFUSED(onnxgrad_options_set(options, "lr", nullptr), "value must not be NULL");
  REFUSED(onnxgrad_trainer_fit(trainer, data, nullptr, options, nullptr, nullptr, nullptr),
          "\"loss\" is not for fit");
  REFUSED(onnxgrad_trainer_fit(nullptr, data, nullptr, nullptr, nullptr, nullptr, nullptr), "NULL");
  REFUSED(onnxgrad_trainer_step(trainer, nullptr, nullptr, nullptr), "batch must not be NULL");
  REFUSED(onnxgrad_model_load(nullptr, nullptr, nullptr), "must not be NULL");
  const int64_t size = 3;
  REFUSED(onnxgrad_tensors_set(batch, "x", ONNXGRAD_INT64, &size, 1, &size, 8), "takes 24 bytes");
  REFUSED(onnxgrad_tensors_set(batch, "x", 8, &size, 1, &size, 8), "supported type");
  REFUSED(onnxgrad_tensors_number(batch, "label", &number), "Did you mean \"labels\"");
  EXPECT_EQ(floats_in(batch, "x"), (std::vector<float>{3, 4}));
  REFUSED(onnxgrad_model_load_bytes("\xff", 1, nullptr, model.place()), "ONNX");
  EXPECT_EQ(model.handle, nullptr);
}

}  // namespace
}  // namespace onnxgrad::testing
