// The schedule verifier, on a sound schedule that is then broken in one way at a time.
#include "passes/schedule/verify.hpp"

#include "kernel_test.hpp"

namespace onnxgrad::testing {
namespace {

class Verifier : public KernelTest {
 protected:
  void SetUp() override {
    const std::vector<Tensor> inputs = draw({{4, 3}, {3, 5}, {4, 5}});
    const Build build = [&](X x) {
      const Value state = x[0].graph().state(inputs[2]), y = relu(matmul(x[0], x[1]));
      check_within(y, 0, 9, "{}");
      x[0].graph().assign(state, state + y);
      return Values{y};
    };
    sound_ = compile(build, inputs, cpu::device(), {.fuse = false})->schedule();
  }

  std::string fault_after(const std::function<void(std::vector<Launch>&)>& damage) const {
    Schedule schedule = sound_;
    damage(schedule.launches);
    try {
      verify(schedule);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

 private:
  Schedule sound_;
};

TEST_F(Verifier, NamesEachKindOfFault) {
  using Launches = std::vector<Launch>;
  EXPECT_EQ(fault_after([](Launches& /*all*/) {}), "");
  const std::vector<std::pair<std::string, void (*)(Launches&)>> damages{
      {"before anything has written", [](Launches& all) { std::swap(all[0], all[1]); }},
      {"reaches from element 1 to 12", [](Launches& all) { ++all[0].inputs[0].offset; }},
      {"only to be read", [](Launches& all) { all[0].outputs.push_back(all[0].inputs[0]); }},
      {"used before it is computed",
       [](Launches& all) { all[1].expression.code.back().operands[0] = 7; }},
      {"but its expression 21", [](Launches& all) { ++all[1].expression.size; }},
      {"state has been written",
       [](Launches& all) { all.push_back(*std::ranges::find(all, Op::Check, &Launch::op)); }},
      {"writes output 0", [](Launches& all) { all.resize(2); }}};
  for (const auto& [message, damage] : damages)
    EXPECT_NE(fault_after(damage).find(message), std::string::npos) << fault_after(damage);
}

}  // namespace
}  // namespace onnxgrad::testing
