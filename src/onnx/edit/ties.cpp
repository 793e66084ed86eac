// Weights are compared bit for bit, both as stored and transposed.
#include "onnx/edit/ties.hpp"

#include <algorithm>
#include <cstring>

#include "core/convert.hpp"
#include "core/fail.hpp"
#include "core/narrow.hpp"
#include "core/shape.hpp"
#include "onnx/edit/structure.hpp"
#include "onnx/io/proto_builders.hpp"
#include "onnx/parameters/constant_kinds.hpp"

namespace onnxgrad::onnx {
namespace {

Tensor row_of(const Tensor& x, int64_t row) {
  return x.view({x.shape().begin() + 1, x.shape().end()},
                {x.strides().begin() + 1, x.strides().end()}, row * x.strides()[0]);
}

/// Gives up at the first row that differs.
bool are_equal(const Tensor& a, const Tensor& b) {
  if (wide(a.dtype()) != wide(b.dtype()) || a.shape() != b.shape()) return false;
  if (a.rank() < 2) {
    const Tensor first = widened(a).contiguous(), second = widened(b).contiguous();
    return a.size() == 0 || std::memcmp(first.data(), second.data(), first.bytes()) == 0;
  }
  for (int64_t row = 0; row < a.shape()[0]; ++row) {
    if (!are_equal(row_of(a, row), row_of(b, row))) return false;
  }
  return true;
}

}  // namespace

std::vector<std::pair<std::string, std::string>> find_copies(const Weights& weights) {
  std::vector<std::pair<std::string, std::string>> pairs;
  std::multimap<double, const Weight*> by_corner;  // A transpose keeps the first element.
  for (const Weight& weight : weights.all()) {
    const Tensor& own = weight.storage();
    if (weight.kind != Weight::Parameter || own.rank() != 2 || contains(own.shape(), 1)) continue;
    const double corner = own.view({}, {}).item();
    // Skip matrices that start with 0 or 1: those that are equal only by initialisation are filled
    // with zeros or ones.
    if (!(std::abs(corner) > 0) || corner == 1) continue;
    const auto [first, last] = by_corner.equal_range(corner);
    const auto same = std::find_if(first, last, [&](const auto& entry) {
      return are_equal(entry.second->storage(), own) ||
             are_equal(transposed(entry.second->storage()), own);
    });
    same != last ? void(pairs.emplace_back(same->second->name, weight.name))
                 : void(by_corner.emplace(corner, &weight));
  }
  return pairs;
}

std::vector<SharedEmbedding> find_shared_embeddings(const Weights& weights) {
  std::vector<SharedEmbedding> found;
  for (const Weight& table : weights.all()) {
    const Tensor& rows = table.storage();
    if (table.kind != Weight::Parameter || !table.is_table || rows.rank() != 2 || is_uniform(rows))
      continue;
    for (const Weight& copy : weights.all()) {
      const bool are_declared_apart = !table.declared_as.empty() && !copy.declared_as.empty() &&
                                      table.declared_as != copy.declared_as;
      if (copy.kind != Weight::Parameter || !copy.is_matrix || copy.is_table ||
          are_declared_apart || copy.proto->dtype != table.proto->dtype ||
          std::ranges::count(found, &copy, &SharedEmbedding::copy) != 0)
        continue;
      if (copy.leader != nullptr) {
        if (copy.leader == &table) found.push_back({&table, &copy, copy.is_transposed});
      } else if (const bool is_same = are_equal(rows, copy.storage());
                 is_same || are_equal(transposed(rows), copy.storage())) {
        found.push_back({&table, &copy, !is_same});
      }
    }
  }
  return found;
}

void tie(GraphProto& graph, Weights& weights, const std::string& kept, const std::string& copy) {
  if (kept == copy) fail("\"{}\" cannot be tied to itself", kept);
  const Weight &first = *weights.find(kept), &second = *weights.find(copy);
  if (first.leader == &second) return;  // A trainer has made them one already.
  const auto makes = [](const Weight& weight) {
    return [&weight](const NodeProto& node) {
      return node.is("Constant") && contains(node.outputs, weight.name);
    };
  };
  for (const Weight* weight : {&first, &second}) {
    if (weight->kind != Weight::Parameter || (!contains(graph.initializers, weight->proto) &&
                                              std::ranges::none_of(graph.nodes, makes(*weight)))) {
      fail("\"{}\" is not a parameter of the main graph, so it cannot be tied", weight->name);
    }
  }
  const bool is_same = are_equal(first.storage(), second.storage());
  if (first.proto->dtype != second.proto->dtype ||
      (!is_same && !are_equal(transposed(first.storage()), second.storage()))) {
    fail("\"{}\" ({} {}) and \"{}\" ({} {}) are neither equal nor each other's transpose", kept,
         first.proto->dtype, first.storage().shape(), copy, second.proto->dtype,
         second.storage().shape());
  }
  NodeProto maker = make_node(is_same ? "Identity" : "Transpose", {kept}, {copy});
  maker.opset = 1;
  rename_declarations(graph, [&](const std::string& name) {
    return name == copy && std::ranges::count(graph.outputs, copy, &ValueInfo::name) == 0 ? ""
                                                                                          : name;
  });
  std::erase(graph.initializers, second.proto);
  std::erase_if(graph.nodes, makes(second));
  graph.nodes.insert(graph.nodes.begin(), std::move(maker));
  sort_nodes(graph);
  weights.merge(kept, copy);
}

}  // namespace onnxgrad::onnx
