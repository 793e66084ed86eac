// Handing rows over, with workers that take their turns on one thread.
#include "cpu/handover.hpp"

#include "support.hpp"

namespace onnxgrad::testing {
namespace {

using cpu::Handover;
using cpu::Stint;

TEST(Handover, EachRowGoesThroughEachSlabOnceAndInOrder) {
  std::mt19937 generator(1);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(generator() % most); };
  int64_t taken = 0;
  for (int round = 0; round < 300; ++round) {
    const int64_t first = up_to(90), count = up_to(400), slabs = up_to(6), grain = up_to(40);
    const int64_t strip_rows = up_to(48), overhead = up_to(30);
    std::vector<float> done(2 * count);  // How many slabs, at a pitch of 2.
    constexpr int kWorkers = 4;
    Handover handover(kWorkers);
    std::array<std::optional<Stint>, kWorkers> stints{
        Stint{7, {first, count}, 0, slabs, {done.data(), 2}, true}};
    handover.offer(0, *stints[0]);
    while (std::ranges::any_of(stints, &std::optional<Stint>::has_value)) {
      const auto worker = static_cast<int>(generator() % kWorkers);
      std::optional<Stint>& stint = stints[worker];
      if (!stint) {
        stint = handover.take(grain, overhead);
        if (!stint) continue;
        ++taken;
        EXPECT_EQ(stint->task, 7);
        for (const int64_t edge : {stint->rows.first, stint->rows.end()})
          EXPECT_TRUE(edge % grain == 0 || edge == first || edge == first + count);
        handover.offer(worker, *stint);
        continue;
      }
      // A strip is at work from one of its worker's turns to the next.
      for (int64_t row = stint->strip.first; row < stint->strip.end(); ++row) {
        float& sum = *stint->sums[row - stint->rows.first];
        ASSERT_EQ(&sum, &done[2 * (row - first)]);
        ASSERT_EQ(sum++, stint->slab);
      }
      if (!handover.advance(worker, strip_rows, *stint)) stint.reset();
    }
    for (int64_t row = 0; row < count; ++row) ASSERT_EQ(done[2 * row], slabs);
  }
  EXPECT_GT(taken, 300);
}

TEST(Handover, TakesAboutHalfOfWhatIsLeftUnlessThatGainsNothing) {
  std::vector<float> sums(400);
  Stint stint{0, {0, 400}, 2, 4, {sums.data(), 1}, false, {40, 40}};
  EXPECT_FALSE(stint.split(10, 720));
  const Stint tail = stint.split(10, 0).value_or(stint);
  EXPECT_EQ(tail.left(), 360);
  EXPECT_EQ(stint.left(), 360);

  // At the end of a slab, only the rows that have been through it can go.
  stint = {0, {0, 400}, 2, 4, {sums.data(), 1}, false, {360, 40}};
  const Stint front = stint.split(10, 0).value_or(stint);
  EXPECT_EQ(front.slab, 3);
  EXPECT_EQ(front.left(), 200);
  EXPECT_EQ(stint.left(), 200);
}

}  // namespace
}  // namespace onnxgrad::testing
