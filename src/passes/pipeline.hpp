// The compiler's passes as one named list, and the two switches that let a person watch them:
// ONNXGRAD_DUMP=folder writes the program as text after each pass, and ONNXGRAD_SKIP=pass,pass
// leaves optional ones out.
#pragma once

#include <filesystem>

#include "graph/graph.hpp"
#include "passes/target.hpp"

namespace onnxgrad::ir {

/// One entry of the pass list in pipeline.cpp.
struct Pass {
  enum Need : uint8_t { Required, Optional };
  /// A pass that is called while the graph is built, or by the runtime. The others are called by
  /// `schedule_graph`.
  struct Elsewhere {};
  /// Returns null if it would change nothing.
  using OnGraph = std::unique_ptr<Graph> (*)(const Graph&, const Target&);
  using ToSchedule = Schedule (*)(const Graph&, const Target&);
  using OnSchedule = void (*)(Schedule&, const Target&);

  std::string_view name;
  Need need;
  std::string_view summary;
  std::variant<Elsewhere, OnGraph, ToSchedule, OnSchedule> run{};
};

/// In the order in which they run.
std::span<const Pass> passes();

/// The passes that ONNXGRAD_SKIP names. A name that is unknown, or of a required pass, is an error.
std::vector<std::string> skipped_passes();

/// ONNXGRAD_DUMP and ONNXGRAD_SKIP, as they were when one program began to compile. A graph without
/// a trace, such as one that only folds a constant, runs every pass and is not dumped.
class PassTrace {
 public:
  PassTrace();

  bool skips(std::string_view pass) const { return contains(skipped_, pass); }
  bool dumps() const { return !folder_.empty(); }
  /// Writes a file such as `001.05-layout.txt`: the process's first program, after its fifth pass.
  void dump(std::string_view pass, const std::string& text);

 private:
  std::vector<std::string> skipped_;
  std::filesystem::path folder_;
  int program_ = 0, files_ = 0;
};

/// For the passes that run while a graph is built.
bool is_skipped(const Graph& graph, std::string_view pass);
/// Dumps the nodes that `roots` or an effect depend on.
void after_pass(const Graph& graph, std::string_view pass, const Values& roots = {});
/// Dumps the schedule. It is also verified if there is a dump, and always in a debug build.
void after_pass(const Schedule& schedule, std::string_view pass, PassTrace* trace);

/// Runs the passes from "simplify" to "drop-stores". Without `fuses`, each node stays a launch of
/// its own: the optional passes after "layout" are left out.
Schedule schedule_graph(std::unique_ptr<Graph> graph, const Target& target, bool fuses);

}  // namespace onnxgrad::ir
