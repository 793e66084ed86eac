// Shell patterns. The expected results are those of POSIX's fnmatch.
#include <gtest/gtest.h>

#include "core/text.hpp"

namespace onnxgrad {
namespace {

TEST(Glob, MatchesAsTheShellDoes) {
  using Pairs = std::initializer_list<std::pair<const char*, const char*>>;
  for (const auto& [pattern, name] : Pairs{{"", ""},
                                           {"*", ""},
                                           {"*.bias", "/a.b/c.bias"},
                                           {"a*b*c", "abbcbc"},
                                           {"l?.w", "l3.w"},
                                           {"l[0-3x]", "l2"},
                                           {"l[!0-3]", "l7"},
                                           {"[]]", "]"},
                                           {"[a-]", "-"},
                                           {"a\\*", "a*"},
                                           {"a[b", "a[b"}})
    EXPECT_TRUE(matches_glob(pattern, name)) << pattern;
  for (const auto& [pattern, name] : Pairs{{"", "a"},
                                           {"?", ""},
                                           {"*.bias", "c.bias2"},
                                           {"a*b*c", "acb"},
                                           {"l[0-3]", "l4"},
                                           {"l[^0-3]", "l3"},
                                           {"a\\*", "ab"},
                                           {"A", "a"}})
    EXPECT_FALSE(matches_glob(pattern, name)) << pattern;
}

}  // namespace
}  // namespace onnxgrad
