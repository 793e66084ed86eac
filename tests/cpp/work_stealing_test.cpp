// Handing rows over, with workers that take their turns on one thread.
#include "cpu/gemm/work_stealing.hpp"

#include "support.hpp"

namespace onnxgrad::testing {
namespace {

using cpu::RowStealer;
using cpu::WorkItem;

TEST(RowStealer, EachRowGoesThroughEachSlabOnceAndInOrder) {
  std::mt19937 generator(1);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(generator() % most); };
  int64_t taken = 0;
  for (int round = 0; round < 300; ++round) {
    const int64_t first = up_to(90), count = up_to(400), kc_blocks = up_to(6), grain = up_to(40);
    const int64_t mc = up_to(48), overhead = up_to(30);
    std::vector<float> done(2 * count);  // How many slabs, at a pitch of 2.
    constexpr int kWorkers = 4;
    RowStealer stealer(kWorkers);
    std::array<std::optional<WorkItem>, kWorkers> items{
        WorkItem{7, {first, count}, 0, kc_blocks, {done.data(), 2}, true}};
    stealer.offer(0, *items[0]);
    while (std::ranges::any_of(items, &std::optional<WorkItem>::has_value)) {
      const auto worker = static_cast<int>(generator() % kWorkers);
      std::optional<WorkItem>& item = items[worker];
      if (!item) {
        item = stealer.take(grain, overhead);
        if (!item) continue;
        ++taken;
        EXPECT_EQ(item->task, 7);
        for (const int64_t edge : {item->rows.first, item->rows.end()})
          EXPECT_TRUE(edge % grain == 0 || edge == first || edge == first + count);
        stealer.offer(worker, *item);
        continue;
      }
      // A strip is at work from one of its worker's turns to the next.
      for (int64_t row = item->mc_block.first; row < item->mc_block.end(); ++row) {
        float& sum = *item->sums[row - item->rows.first];
        ASSERT_EQ(&sum, &done[2 * (row - first)]);
        ASSERT_EQ(sum++, item->kc_block);
      }
      if (!stealer.advance(worker, mc, *item)) item.reset();
    }
    for (int64_t row = 0; row < count; ++row) ASSERT_EQ(done[2 * row], kc_blocks);
  }
  EXPECT_GT(taken, 300);
}

TEST(RowStealer, TakesAboutHalfOfWhatIsLeftUnlessThatGainsNothing) {
  std::vector<float> sums(400);
  WorkItem item{0, {0, 400}, 2, 4, {sums.data(), 1}, false, {40, 40}};
  EXPECT_FALSE(item.split(10, 720));
  const WorkItem tail = item.split(10, 0).value_or(item);
  EXPECT_EQ(tail.left(), 360);
  EXPECT_EQ(item.left(), 360);

  // At the end of a slab, only the rows that have been through it can go.
  item = {0, {0, 400}, 2, 4, {sums.data(), 1}, false, {360, 40}};
  const WorkItem front = item.split(10, 0).value_or(item);
  EXPECT_EQ(front.kc_block, 3);
  EXPECT_EQ(front.left(), 200);
  EXPECT_EQ(item.left(), 200);
}

}  // namespace
}  // namespace onnxgrad::testing
