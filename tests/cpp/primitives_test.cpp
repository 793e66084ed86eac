// One table of cases checks each primitive twice. In float64, coarse primitives become their
// definitions, which the float32 kernels must match. And gradients must match finite differences.
#include <set>

#include "support.hpp"

namespace onnxgrad::testing {
namespace {

using namespace ir;
using X = const Values&;

struct Case {
  std::string name;
  std::vector<Shape> shapes;
  std::function<Value(X)> build;
  double low = -1;
};

Value indices(Value like, const Shape& shape, const std::vector<int64_t>& values) {
  return like.graph().constant(Tensor::from(shape, values));
}

Value joined(Values values) {
  for (Value& value : values) value = flat(value);
  return concat(values, 0);
}

void add_elementwise(std::vector<Case>& cases) {
  for (size_t number = 0; number < std::size(kScalarOps); ++number) {
    const auto op = static_cast<ScalarOp>(number);
    if (op == ScalarOp::Cast || op == ScalarOp::Random || op == ScalarOp::Select ||
        info(op).types == ScalarOpInfo::Integer)
      continue;
    const bool positive = op == ScalarOp::Sqrt || op == ScalarOp::Log || op == ScalarOp::Log1p ||
                          op == ScalarOp::Pow || op == ScalarOp::Div || op == ScalarOp::Remainder;
    const auto build = [op](X x) {
      const Value a = op == ScalarOp::Asin || op == ScalarOp::Acos ? 0.9 * x[0]
                      : op == ScalarOp::Acosh                      ? 3 + x[0]
                                                                   : 3 * x[0];
      const Value y = info(op).operands == 1   ? elementwise(op, {a})
                      : info(op).operands == 2 ? elementwise(op, {a, x[1]})
                                               : elementwise(op, {a, x[1], x[2]});
      return cast(y, a.dtype());
    };
    cases.push_back(
        {std::string(info(op).name), {{5, 37}, {37}, {5, 1}}, build, positive ? 0.2 : -1});
  }
  cases.push_back({"Select", {{70}, {70}}, [](X x) { return select(x[0] > 0, x[0], x[1]); }});
  cases.push_back(
      {"Cast", {{70}}, [](X x) { return cast(cast(x[0], DType::Float64), x[0].dtype()); }});
}

void add_moves(std::vector<Case>& cases) {
  const std::vector<Case> all{
      {"Transpose",
       {{3, 21, 18}},
       [](X x) {
         return flat(transpose(x[0], {2, 0, 1}));
       }},
      {"Broadcast",
       {{3, 1, 4}},
       [](X x) {
         return broadcast_to(x[0], {2, 3, 5, 4});
       }},
      {"Slice", {{9, 8}}, [](X x) { return slice(slice(x[0], 0, 7, 3, -2), 1, 1, 4); }},
      {"OverlappingSlices", {{9}}, [](X x) { return slice(x[0], 0, 0, 5) * slice(x[0], 0, 3, 5); }},
      {"Concat",
       {{2, 3}, {2, 5}},
       [](X x) {
         return concat({x[0], x[1], x[0]}, 1);
       }},
      {"Pad",
       {{4, 5}, {}},
       [](X x) {
         return pad(x[0], {1, -1}, {2, 3}, x[1]);
       }},
      {"Gather",
       {{3, 4, 19}},
       [](X x) {
         return gather(x[0], indices(x[0], {2, 2}, {1, 3, 1, 0}), 1);
       }},
      {"Embedding",
       {{40, 37}, {37}},
       [](X x) {
         const Value rows =
             tanh(gather(x[0], indices(x[0], {2, 3}, {39, 3, 39, 0, 7, 3}), 0) + x[1]);
         return matmul(rows, transpose_matrix(x[0]));
       }},
      {"Iota",
       {{6, 7}},
       [](X x) {
         return x[0] * cast(transpose_matrix(iota(x[0].graph(), {7, 6})), x[0].dtype());
       }},
  };
  cases.insert(cases.end(), all.begin(), all.end());
  for (const Combiner combiner :
       {Combiner::Sum, Combiner::Max, Combiner::Min, Combiner::Product, Combiner::Replace}) {
    const std::string number = std::to_string(static_cast<int>(combiner));
    cases.push_back({"Scatter" + number, {{2, 4, 19}, {2, 3, 19}}, [=](X x) {
                       return scatter(x[0], indices(x[0], {3}, {2, 0, 2}), x[1], 1, combiner);
                     }});
    cases.push_back({"ScatterLongRows" + number, {{5, 700}, {80, 700}}, [=](X x) {
                       return scatter(x[0], iota(x[0].graph(), {80}) * 3 % 5, x[1], 0, combiner);
                     }});
    if (combiner == Combiner::Replace) continue;
    cases.push_back({"Reduce" + number, {{3, 4, 5}}, [=](X x) {
                       return joined({reduce(combiner, x[0], {0, 2}), reduce(combiner, x[0], {1})});
                     }});
  }
  for (const Axes& axes : {Axes{0}, {1}, {2}, {0, 1}, {0, 2}, {0, 1, 2}}) {
    cases.push_back({"LargeSum" + std::to_string(cases.size()), {{37, 45, 50}}, [=](X x) {
                       return sum(x[0], axes);
                     }});
  }
}

void add_products(std::vector<Case>& cases) {
  const auto add = [&](const std::string& name, const Shape& a, const Shape& b) {
    cases.push_back({name, {a, b}, [](X x) { return matmul(x[0], x[1]); }});
  };
  add("MatMulSmall", {5, 3}, {3, 7});
  add("MatMulVector", {33}, {33, 64});
  add("MatMulColumn", {70, 33}, {33});
  add("MatMulBatches", {2, 1, 13, 9}, {3, 9, 17});
  add("MatMulTinyMatrices", {70, 3, 4}, {70, 4, 2});
  add("MatMulManyVectors", {64, 1, 300}, {64, 300, 1});
  add("MatMulWide", {13, 70}, {70, 1100});
  add("MatMulTall", {2500, 24}, {24, 20});
  add("MatMulDeep", {7, 3300}, {3300, 19});
  add("MatMulBlocks", {101, 790}, {790, 150});
  cases.push_back({"MatMulTransposed", {{130, 110}, {65, 130}}, [](X x) {
                     return transpose_matrix(
                         matmul(transpose_matrix(x[0]), transpose_matrix(x[1])));
                   }});
  cases.push_back({"MatMulStrided", {{20, 240}, {30, 40}}, [](X x) {
                     return matmul(slice(x[0], 1, 0, 15, 16),
                                   slice(slice(x[1], 0, 29, 15, -2), 1, 0, 13, 3));
                   }});
  cases.push_back({"MatMulEpilogue", {{150, 40}, {40, 48}, {48}}, [](X x) {
                     const Value y = tanh(matmul(x[0], x[1]) + x[2]);
                     return joined({y, sum(y, {0})});
                   }});
}

void add_windows(std::vector<Case>& cases) {
  struct Geometry {
    std::string name;
    Shape image, positions;
    int64_t filters;
    Window window;
  };
  const std::vector<Geometry> all{
      {"Pointwise", {4, 16, 32, 24}, {16, 32}, 10, {{1, 1}, {1, 1}, {1, 1}, {0, 0}}},
      {"Line", {2, 17, 5}, {8}, 7, {{3}, {2}, {1}, {0}}},
      {"Same", {2, 9, 10, 48}, {9, 10}, 20, {{3, 3}, {1, 1}, {1, 1}, {1, 1}}},
      // These are Winograd's: with many tiles and with few, in whole vectors and not, and in folds.
      {"ManyTiles", {9, 15, 18, 32}, {15, 18}, 32, {{3, 3}, {1, 1}, {1, 1}, {1, 1}}},
      {"ManyRaggedTiles", {5, 21, 18, 27}, {19, 20}, 21, {{3, 3}, {1, 1}, {1, 1}, {0, 3}}},
      {"FewTiles", {2, 7, 8, 64}, {7, 8}, 80, {{3, 3}, {1, 1}, {1, 1}, {1, 1}}},
      {"FewRaggedTiles", {2, 9, 8, 53}, {8, 7}, 70, {{3, 3}, {1, 1}, {1, 1}, {1, 0}}},
      {"ManyFolded", {3, 19, 22, 27}, {18, 21}, 33, {{5, 6}, {1, 1}, {1, 1}, {1, 3}}},
      {"FewFolded", {2, 9, 10, 41}, {9, 10}, 70, {{5, 5}, {1, 1}, {1, 1}, {2, 2}}},
      {"ManySpread", {3, 23, 22, 32}, {21, 22}, 40, {{3, 3}, {1, 1}, {2, 3}, {1, 3}}},
      {"FewSpread", {2, 14, 8, 64}, {14, 8}, 72, {{3, 3}, {1, 1}, {2, 1}, {2, 1}}},
      {"TiledVolume",
       {2, 5, 11, 12, 24},
       {4, 11, 12},
       36,
       {{2, 3, 3}, {1, 1, 1}, {2, 1, 1}, {1, 1, 1}}},
      // And with tiles along one axis.
      {"ManyAlong", {3, 203, 45}, {201}, 51, {{3}, {1}, {1}, {0}}},
      {"FewAlong", {2, 75, 70}, {77}, 72, {{8}, {1}, {2}, {9}}},
      {"ManyDown", {2, 18, 17, 48}, {18, 15}, 50, {{3, 1}, {1, 1}, {1, 2}, {1, -1}}},
      {"FewAcross",
       {2, 2, 3, 23, 64},
       {1, 4, 23},
       80,
       {{2, 1, 3}, {1, 1, 1}, {1, 3, 1}, {0, 0, 1}}},
      // And with strides, where pieces of two taps leave planes out.
      {"ManyHalved", {3, 33, 31, 40}, {16, 16}, 45, {{4, 4}, {2, 2}, {1, 1}, {1, 2}}},
      {"FewHalved", {4, 23, 16, 64}, {12, 8}, 64, {{5, 4}, {2, 2}, {1, 1}, {2, 1}}},
      {"ThirdsAlong", {2, 470, 52}, {156}, 56, {{10}, {3}, {1}, {3}}},
      // On AMX, a step of the data gradient's depth spans two taps.
      {"Seams", {3, 16, 18, 80}, {8, 9}, 75, {{3, 3}, {2, 2}, {1, 1}, {1, 1}}},
      // These see so much padding that they are cut into pieces that see none.
      {"OnePixel", {37, 1, 1, 70}, {1, 1}, 90, {{3, 3}, {1, 1}, {1, 1}, {1, 1}}},
      {"FourPixels", {45, 2, 2, 130}, {2, 2}, 144, {{3, 3}, {1, 1}, {1, 1}, {1, 1}}},
      {"SmallHalved", {40, 4, 3, 192}, {2, 2}, 200, {{4, 3}, {2, 2}, {1, 1}, {1, 1}, 2}},
      {"FarApart", {3, 7, 30, 100}, {7, 15}, 96, {{3, 3}, {1, 2}, {9, 14}, {9, 14}}},
      {"MostlyPadding", {30, 3, 100}, {20}, 70, {{5}, {1}, {1}, {11}}},
      {"Stem", {2, 20, 19, 3}, {10, 10}, 32, {{7, 7}, {2, 2}, {1, 1}, {3, 3}}},
      {"Deep", {3, 26, 26, 2}, {26, 26}, 16, {{2, 2}, {1, 1}, {1, 1}, {0, 1}}},
      {"Grey", {3, 9, 21, 1}, {5, 20}, 12, {{3, 4}, {2, 1}, {1, 2}, {1, 3}}},
      {"LongGrey", {2, 900, 1}, {500}, 3, {{401}, {1}, {1}, {0}}},
      {"DepthwiseWhole", {2, 5, 33, 32}, {5, 33}, 32, {{3, 3}, {1, 1}, {1, 1}, {1, 1}, 32}},
      {"Skipping", {1, 8, 8, 17}, {3, 4}, 5, {{1, 1}, {3, 2}, {1, 1}, {0, 0}}},
      {"Dilated", {2, 12, 13, 6}, {5, 3}, 9, {{2, 3}, {2, 4}, {3, 2}, {1, 0}, 3}},
      {"Cropped", {1, 9, 9, 4}, {5, 12}, 4, {{3, 2}, {1, 1}, {1, 1}, {-1, 3}}},
      {"Volume", {2, 4, 5, 6, 4}, {2, 5, 3}, 6, {{2, 3, 2}, {2, 1, 2}, {1, 1, 1}, {0, 1, 0}, 2}},
      {"Depthwise", {2, 9, 11, 37}, {9, 11}, 37, {{3, 3}, {1, 1}, {1, 1}, {1, 1}, 37}},
      {"DepthwiseHalved", {3, 15, 16, 24}, {8, 8}, 24, {{3, 3}, {2, 2}, {1, 1}, {1, 1}, 24}},
      {"DepthwiseStrided",
       {2, 3, 11, 12, 16},
       {2, 6, 4},
       16,
       {{2, 5, 3}, {1, 2, 3}, {1, 1, 2}, {0, 2, 1}, 16}},
      {"DepthwiseWide", {2, 6, 19, 21}, {6, 19}, 21, {{5, 7}, {1, 1}, {1, 1}, {2, 3}, 21}},
      {"DepthwiseLong", {2, 45, 9}, {18}, 9, {{25}, {2}, {1}, {7}, 9}},
      {"DepthwiseSpread", {1, 7, 29, 16}, {7, 29}, 16, {{3, 5}, {1, 1}, {2, 3}, {2, 6}, 16}},
      {"DepthwiseUneven", {2, 61, 6}, {13}, 6, {{4}, {4}, {6}, {3}, 6}},
      {"DepthwiseSkipping", {2, 7, 30, 5}, {3, 10}, 5, {{1, 2}, {3, 3}, {1, 1}, {0, 0}, 5}},
      {"Pairs", {2, 5, 16, 22}, {5, 16}, 22, {{3, 3}, {1, 1}, {1, 1}, {1, 1}, 11}},
      {"Fours", {3, 9, 15, 20}, {5, 8}, 20, {{3, 3}, {2, 2}, {1, 1}, {1, 1}, 5}},
      {"Eights", {2, 40, 24}, {36}, 24, {{5}, {1}, {2}, {2}, 3}},
      {"Sixteens", {1, 4, 7, 48}, {4, 7}, 48, {{3, 4}, {1, 1}, {1, 1}, {1, 2}, 3}},
      {"WideGroups",
       {1, 2, 3, 9, 64},
       {2, 2, 9},
       64,
       {{1, 2, 1}, {1, 1, 1}, {1, 1, 1}, {0, 0, 0}, 2}},
      {"ManyFilters", {1, 6, 6, 6}, {4, 4}, 12, {{3, 3}, {1, 1}, {1, 1}, {0, 0}, 3}},
      // In these, neighbouring positions are computed as one.
      {"FewFilters", {5, 32, 30, 3}, {28, 30}, 5, {{5, 3}, {1, 1}, {1, 1}, {0, 2}}},
      {"FewStrided", {4, 33, 64, 2}, {33, 32}, 1, {{2, 5}, {1, 2}, {2, 1}, {1, 1}}},
      {"FewInPhases", {2, 47, 50, 3}, {23, 25}, 9, {{4, 7}, {2, 2}, {1, 1}, {1, 3}}},
      {"FewCropped", {3, 1500, 1}, {1496}, 8, {{3}, {1}, {1}, {-1}}},
      {"FewInLongStrides", {2, 2100, 1}, {53}, 10, {{100}, {40}, {1}, {33}}},
      {"FewInPatches", {2, 50, 45, 3}, {7, 9}, 6, {{7, 5}, {7, 5}, {1, 1}, {0, 0}}},
      {"FewOverAnAxis", {5, 40, 21, 1}, {37, 1}, 7, {{4, 20}, {1, 1}, {1, 1}, {0, 0}}},
      {"FewOfMany", {3, 41, 37, 9}, {39, 37}, 2, {{3, 2}, {1, 1}, {2, 1}, {1, 1}}},
      {"FewOfManyPadded", {2, 2050, 8}, {2056}, 1, {{3}, {1}, {1}, {4}}},
      {"OnePosition", {3, 4, 5, 9}, {1, 1}, 11, {{3, 6}, {2, 1}, {1, 1}, {0, 1}}},
      {"OneFilterForEachGroup", {2, 7, 9, 15}, {4, 9}, 5, {{3, 3}, {2, 1}, {1, 1}, {1, 1}, 5}},
      {"Multiplier", {1, 6, 6, 3}, {4, 4}, 6, {{3, 3}, {1, 1}, {1, 1}, {0, 0}, 3}},
  };
  for (const Geometry& g : all) {
    Shape weight = g.window.kernel;
    weight.insert(weight.end(), {g.image.back() / g.window.groups, g.filters});
    const Shape output = image_shape(g.image[0], g.positions, g.filters);
    const Shape sizes(g.image.begin() + 1, g.image.end() - 1);
    cases.push_back({"Conv" + g.name, {g.image, weight}, [=](X x) {
                       return conv(x[0], x[1], g.window, g.positions);
                     }});
    cases.push_back({"ConvDataGrad" + g.name, {output, weight}, [=](X x) {
                       return conv_data_grad(x[0], x[1], g.window, sizes);
                     }});
    cases.push_back({"ConvWeightGrad" + g.name, {g.image, output}, [=](X x) {
                       return conv_weight_grad(x[0], x[1], g.window);
                     }});
    // In these, some windows see only padding, and have no maximum.
    const bool has_maximum = !contains(std::array{"Cropped", "ManyRaggedTiles", "FewOfManyPadded",
                                                  "MostlyPadding", "ManyDown", "FewAcross"},
                                       g.name);
    for (const bool maximum : {false, true}) {
      if (maximum && !has_maximum) continue;
      const auto pool = [=](Value x) {
        return maximum ? max_pool(x, g.window, g.positions).value
                       : sum_pool(x, g.window, g.positions);
      };
      const std::string name = maximum ? "MaxPool" : "SumPool";
      cases.push_back({name + g.name, {g.image}, [=](X x) { return pool(x[0]); }});
      cases.push_back({name + "Grad" + g.name,
                       {g.image, image_shape(g.image[0], g.positions, g.image.back())},
                       [=](X x) {
                         return differentiate({{pool(x[0]), x[1]}}, {x[0]})[0];
                       }});
    }
  }
}

void add_coarse(std::vector<Case>& cases) {
  const auto norm = [](const Normalization& how) {
    return [how](X x) {
      const Normalized result = normalize(x[0], x[1], x[2], how);
      return joined({result.y, result.mean, result.variance});
    };
  };
  const std::vector<Case> all{
      // The factor is exact in narrow types, so only the kernel rounds.
      {"Softmax", {{6, 43}}, [](X x) { return softmax(4 * x[0], 1); }},
      {"SoftmaxAcross", {{6, 5, 3}}, [](X x) { return softmax(x[0], 1); }},
      {"LogSoftmax", {{6, 43}}, [](X x) { return log_softmax(5 * x[0], 1); }},
      {"CrossEntropy",
       {{3, 43}},
       [](X x) {
         const ClassLoss result = cross_entropy(5 * x[0], indices(x[0], {3}, {0, 42, 7}));
         return joined({result.loss, result.log_sum_exp});
       }},
      {"BatchNorm", {{40, 19}, {19}, {19}}, norm({{0}, 1e-5})},
      {"LayerNorm", {{40, 19}, {19}, {19}}, norm({{1}, 1e-5})},
      {"GroupNorm", {{2, 3, 4, 5}, {3, 4, 1}, {3, 4, 1}}, norm({{2, 3}, 1e-5})},
      {"RmsNorm", {{7, 19}, {19}, {}}, norm({{1}, 1e-5, false})},
      {"QuantizedMatMul",
       {{3, 64}, {9, 64}, {21, 2}, {21, 2}},
       [](X x) {
         const Value codes = cast(iota(x[0].graph(), {21, 32}) * 37 % 256, DType::UInt8);
         const QuantizedWeight weight{codes, widen(x[2]) / 16, widen(x[3]) + 8};
         return joined(
             {quantized_matmul(x[0], weight, {4, 32}), quantized_matmul(x[1], weight, {4, 32})});
       }},
      {"Attention",
       {{2, 150, 9}, {2, 37, 9}, {2, 37, 20}, {37}},
       [](X x) {
         const Value visible = iota(x[0].graph(), {150, 37}) % 7 > 1;
         return attention({x[0],
                           x[1],
                           x[2],
                           visible,
                           x[3],
                           scalar(x[0].graph(), DType::Int64, 5),
                           scalar(x[0].graph(), DType::Float32, 0.25),
                           {1.5, -2}});
       }},
      {"AttentionPlain",
       {{700, 16}, {16, 32}, {32, 64}},
       [](X x) {
         return attention({x[0], transpose_matrix(x[1]), x[2], {}, {}, {}, {}, {}});
       }},
      // Late keys are hidden from early queries. All are hidden from query 70, which then sees all.
      {"CausalAttention",
       {{2, 150, 5}, {2, 150, 5}, {2, 150, 7}},
       [](X x) {
         const Value query = iota(x[0].graph(), {150, 1});
         const Value visible = iota(x[0].graph(), {150}) < select(equal(query, 70), 0, query + 1);
         return attention({x[0],
                           x[1],
                           x[2],
                           visible,
                           {},
                           scalar(x[0].graph(), DType::Int64, 5),
                           scalar(x[0].graph(), DType::Float32, 0.25),
                           {1, -1e35}});
       }},
      {"PaddedAttention",
       {{2, 9, 5}, {2, 140, 5}, {2, 140, 7}},
       [](X x) {
         const Value length = iota(x[0].graph(), {2, 1, 1}) * 60 + 5;
         const Value zero = scalar(x[0].graph(), x[0].dtype(), 0);
         const Value bias = select(iota(x[0].graph(), {140}) < length, zero, -INFINITY);
         return attention({x[0], x[1], x[2], {}, bias, {}, {}, {}});
       }},
      {"Lstm",
       {{5, 9, 76}, {76, 19}, {9, 19}, {9, 19}},
       [](X x) {
         const Recurred result = lstm(x[0], x[1], x[2], x[3]);
         return joined({result.hidden, result.last_cell});
       }},
      {"LstmInBlocks",
       {{2, 25, 740}, {740, 185}, {25, 185}, {25, 185}},
       [](X x) { return lstm(x[0], x[1] / 16, x[2], x[3]).hidden; }},
      {"GruOfUnequalLengths",
       {{5, 9, 57}, {57, 19}, {19}, {9, 19}},
       [](X x) {
         const Value counts = iota(x[0].graph(), {5, 1, 1}) < iota(x[0].graph(), {9, 1});
         const Recurred result = gru(x[0], x[1], x[2], x[3], counts);
         return joined({result.hidden, result.last_cell});
       }},
  };
  cases.insert(cases.end(), all.begin(), all.end());
}

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (const auto add : {add_elementwise, add_moves, add_products, add_windows, add_coarse})
    add(cases);
  return cases;
}

std::ostream& operator<<(std::ostream& stream, const Case& shown) { return stream << shown.name; }

std::vector<Tensor> inputs_of(const Case& tested, std::mt19937& generator) {
  std::vector<Tensor> inputs;
  for (const Shape& shape : tested.shapes)
    inputs.push_back(random_tensor(generator, shape, tested.low));
  return inputs;
}

/// The result, its product with a fixed random tensor, and the gradients of that.
Build with_gradients(const Case& tested) {
  return [&](X x) {
    const Value y = tested.build(x);
    std::mt19937 generator(1);
    const Value seed = y.graph().constant(random_tensor(generator, y.shape()).astype(y.dtype()));
    Values outputs{y, sum_all(y * seed)};
    size_t index = 0;
    for (const Value gradient : differentiate({{y, seed}}, x)) {
      outputs.push_back(gradient ? gradient : full_like(x[index], 0));
      ++index;
    }
    return outputs;
  };
}

class Primitive : public ::testing::TestWithParam<Case> {};

TEST_P(Primitive, KernelsMatchTheDefinition) {
  std::mt19937 generator(0);
  const std::vector<Tensor> inputs = inputs_of(GetParam(), generator);
  const std::vector<Tensor> exact =
      run(with_gradients(GetParam()), as_type(inputs, DType::Float64));
  on_every_isa([&](const Device& device) {
    const std::vector<Tensor> found = run(with_gradients(GetParam()), inputs, device);
    for (size_t i = 0; i < exact.size(); ++i) {
      SCOPED_TRACE(i);
      if (i != 1) expect_close(found[i], exact[i], 2e-5);
    }
  });
}

/// The table's shapes reach Winograd's corner cases whether or not the cost model would choose it
/// there.
TEST(Primitives, WinogradMatchesTheDefinitionWhereverItCanRun) {
  int64_t cases = 0;
  for (const Case& each : all_cases()) {
    // The gradients of a forward case are the other two passes.
    if (!each.name.starts_with("Conv") || each.name.find("Grad") != std::string::npos) continue;
    SCOPED_TRACE(each.name);
    std::mt19937 generator(0);
    const std::vector<Tensor> inputs = inputs_of(each, generator);
    const cpu::CpuDevice device(cpu::default_simd(), "winograd");
    const int64_t passes =
        count_kernels(*compile(with_gradients(each), inputs, device), "winograd");
    if (each.name.ends_with("Tiles") || each.name.ends_with("Folded") ||
        each.name.ends_with("Along")) {
      EXPECT_GE(passes, 3);
    }
    if (passes == 0) continue;
    ++cases;
    const std::vector<Tensor> exact = run(with_gradients(each), as_type(inputs, DType::Float64));
    const std::vector<Tensor> found = run(with_gradients(each), inputs, device);
    for (size_t i = 0; i < exact.size(); ++i) {
      if (i != 1) expect_close(found[i], exact[i], 2e-5);
    }
  }
  EXPECT_GE(cases, 13);
}

TEST_P(Primitive, GradientMatchesFiniteDifferences) {
  constexpr double kStep = 1e-7;
  std::mt19937 generator(0);
  const std::vector<Tensor> inputs = as_type(inputs_of(GetParam(), generator), DType::Float64);
  const std::vector<Tensor> outputs = run(with_gradients(GetParam()), inputs);
  const Build total = [&](X x) { return Values{with_gradients(GetParam())(x)[1]}; };
  for (size_t index = 0; index < inputs.size(); ++index) {
    const std::vector<double> direction =
        random_tensor(generator, inputs[index].shape()).to_vector<double>();
    const auto moved = [&](double step) {
      std::vector<Tensor> others = as_type(inputs, DType::Float64);
      for (size_t i = 0; i < direction.size(); ++i)
        others[index].data<double>()[i] += step * direction[i];
      return run(total, others)[0].item();
    };
    const double slope = std::inner_product(direction.begin(), direction.end(),
                                            outputs[2 + index].data<double>(), 0.0);
    EXPECT_NEAR(slope, (moved(kStep) - moved(-kStep)) / (2 * kStep), 1e-5 * (1 + std::abs(slope)))
        << index;
  }
}

INSTANTIATE_TEST_SUITE_P(All, Primitive, ::testing::ValuesIn(all_cases()),
                         ::testing::PrintToStringParamName());

TEST(Primitives, AllThatCarryGradientsAreInTheTable) {
  std::set<Op> seen{Op::Proxy,        Op::OverflowCount, Op::State,
                    Op::StopGradient, Op::HostCall,      Op::List};
  std::mt19937 generator(0);
  for (const Case& tested : all_cases()) {
    Graph graph;
    Values inputs;
    for (const Tensor& input : inputs_of(tested, generator)) inputs.push_back(graph.input(input));
    with_gradients(tested)(inputs);
    for (const Node& node : graph.nodes()) seen.insert(node.op);
  }
  for (int op = 0; !is_effect(static_cast<Op>(op)); ++op) {
    EXPECT_TRUE(seen.contains(static_cast<Op>(op))) << name_of(static_cast<Op>(op));
  }
}

TEST(Primitives, NarrowOperandsAreConvertedWhilePacking) {
  std::mt19937 generator(0);
  for (const Case& tested : all_cases()) {
    const auto is = [&](const char* prefix) { return tested.name.starts_with(prefix); };
    if (!(is("MatMul") || is("Conv") || is("SumPool") || is("Softmax") || is("Attention")))
      continue;
    for (const DType dtype : {DType::BFloat16, DType::Float16}) {
      SCOPED_TRACE(tested.name + " " + std::string(name_of(dtype)));
      const Build forward = [&](X x) { return Values{tested.build(x)}; };
      const std::vector<Tensor> inputs = as_type(inputs_of(tested, generator), dtype);
      const Tensor expected = run(forward, as_type(inputs, DType::Float32))[0];
      on_every_isa([&](const Device& device) {
        expect_close(run(forward, inputs, device)[0], expected,
                     dtype == DType::Float16 ? 2e-3 : 2e-2);
      });
    }
  }
}

}  // namespace
}  // namespace onnxgrad::testing
