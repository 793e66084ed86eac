// An encoder learns vectors that lie near each other for texts that belong together: from anchors
// with their positives and any negatives, or from pairs with a score. It pools as its folder says.
#include <cmath>
#include <set>

#include "core/shape.hpp"
#include "graph/builders.hpp"
#include "tasks/row_labels.hpp"
#include "train/losses/contrastive.hpp"

namespace onnxgrad {
namespace {

/// Retrieval is measured for at most so many anchors, each against all candidates.
constexpr int64_t kMostQueries = 2048;

int64_t sentence_length(const RowJob& job) {
  const TextSettings& settings = job.model().settings;
  if (!job.model().is_pooled && !settings.unsupported_module.empty())
    fail("modules.json has {}, which is not supported", settings.unsupported_module);
  if (!job.model().is_pooled && !contains(kPoolings, settings.pooling))
    fail("the folder's pooling, {}, is not supported", settings.pooling);
  return job.model().max_length(job.dataset.max_length, settings.sentence_length.value_or(512));
}

std::vector<data::TokenSample> encode_apart(const RowJob& job, size_t texts) {
  const int64_t max_length = sentence_length(job);
  std::vector<data::TokenSample> samples(job.rows.size());
  job.rows.each([&](int64_t index, const data::Json& row) {
    for (const std::string& key : std::span(job.rows.text_keys()).first(texts))
      samples[index].texts.push_back(
          job.model().encode(data::text_of(row, key), std::nullopt, max_length));
  });
  return samples;
}

/// The labels are the scores, or else a number for each text, which equal texts share.
data::Samples read_pairs(const RowJob& job, const data::Wanted& wanted) {
  if (wanted.inputs.empty()) return {};
  const size_t texts = job.rows.text_keys().size();
  if (wanted.labels.empty())
    return data::samples_of_tokens(encode_apart(job, 1), {}, job.model().padding, wanted);
  const bool has_scores = !job.rows.label_keys().empty();
  if (texts < 2 || (has_scores && texts > 2))
    fail("each row needs an \"anchor\" and a \"positive\", or two texts and a \"score\"");
  std::vector<data::TokenSample> samples = encode_apart(job, texts);
  Tensor labels;
  if (has_scores) {
    labels = Tensor::from({job.rows.size()}, job.labels().numbers(job.rows));
  } else {
    std::map<std::vector<int64_t>, int64_t> seen;
    std::vector<int64_t> numbers;
    for (const data::TokenSample& sample : samples) {
      for (const data::Encoding& text : sample.texts)
        numbers.push_back(seen.emplace(text.ids, seen.size()).first->second);
    }
    labels = Tensor::from({job.rows.size(), static_cast<int64_t>(texts)}, numbers);
  }
  return data::samples_of_tokens(std::move(samples), labels, job.model().padding, wanted);
}

/// Each value's rank, with equal values at the mean of theirs.
std::vector<double> ranks_of(const std::vector<double>& values) {
  std::vector<double> sorted = values, ranks;
  std::ranges::sort(sorted);
  for (const double value : values) {
    const auto [first, end] = std::equal_range(sorted.begin(), sorted.end(), value);
    ranks.push_back(static_cast<double>(first - sorted.begin()) +
                    static_cast<double>(end - first - 1) / 2);
  }
  return ranks;
}

void measure_spearman(ir::Value vectors, const Tensor& scores, Metrics& metrics) {
  const ir::Value pairs = ir::split_axis(vectors, 0, 2);
  const std::vector<double> a = ranks_of(
                                vectors.graph()
                                    .known(
                                        ir::sum(ir::pick(pairs, 0, 0) * ir::pick(pairs, 0, 1), {1}))
                                    .to_vector<double>()),
                            b = ranks_of(scores.to_vector<double>());
  const double mean = static_cast<double>(a.size() - 1) / 2;
  double both = 0, first = 0, second = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    both += (a[i] - mean) * (b[i] - mean);
    first += std::pow(a[i] - mean, 2);
    second += std::pow(b[i] - mean, 2);
  }
  if (first * second > 0) metrics["spearman"] = both / std::sqrt(first * second);
}

/// Each distinct anchor searches all distinct positives and negatives. Those that some row pairs it
/// with are relevant.
void measure_retrieval(const Tensor& vectors, const Tensor& labels, const ir::Evaluator& evaluator,
                       Metrics& metrics) {
  const int64_t rows = labels.shape()[0], texts = labels.shape()[1], width = vectors.shape()[1];
  const auto number = [&](int64_t text, int64_t row) {
    return labels.data<int64_t>()[row * texts + text];
  };
  std::map<int64_t, int64_t> queries, candidates;  // The place of each among the vectors.
  std::map<int64_t, std::set<int64_t>> relevant;
  for (int64_t row = 0; row < rows; ++row) {
    if (std::ssize(queries) < kMostQueries) queries.emplace(number(0, row), row);
    relevant[number(0, row)].insert(number(1, row));
    for (int64_t text = 1; text < texts; ++text)
      candidates.emplace(number(text, row), (text - 1) * rows + row);
  }
  constexpr int64_t kBlock = 256, kDepth = 10;
  Tensor cosines;
  for (int64_t start = -kBlock; const auto& [query, row] : queries) {
    if (row < start || row >= start + kBlock) {
      start = row / kBlock * kBlock;
      ir::Graph graph(evaluator);
      const auto part = [&](int64_t first, int64_t count) {
        return graph.constant(vectors.view({count, width}, {width, 1}, first * width));
      };
      cosines = graph
                    .known(ir::matmul(part(start, std::min(kBlock, rows - start)),
                                      ir::transpose_matrix(part(rows, (texts - 1) * rows))))
                    .contiguous();
    }
    const std::set<int64_t>& wanted = relevant.at(query);
    const float* own = cosines.data<float>() + (row - start) * cosines.shape()[1];
    std::vector<std::pair<float, int64_t>> ranking;
    for (const auto& [candidate, place] : candidates) {
      if (candidate != query || wanted.contains(query))
        ranking.emplace_back(-own[place], candidate);
    }
    const int64_t depth = std::min(kDepth, std::ssize(ranking));
    std::ranges::partial_sort(ranking, ranking.begin() + depth);
    double gain = 0, ideal = 0;
    for (int64_t rank = 0; rank < depth; ++rank) {
      const double discount = 1 / std::log2(rank + 2);
      gain += wanted.contains(ranking[rank].second) ? discount : 0;
      ideal += rank < std::ssize(wanted) ? discount : 0;
    }
    const auto count = static_cast<double>(queries.size());
    metrics["recall@1"] += wanted.contains(ranking[0].second) ? 1 / count : 0;
    metrics["ndcg@10"] += gain / ideal / count;
  }
}

/// A row for each text, in the order of the data: the first text of each sample, and then the
/// second of each.
Tensor embeddings_of(const TextModel& model, const data::Loader& loader) {
  const auto pool = [&](const ir::Values& reads) {
    const ir::Value vectors = pooled(model.settings.pooling, reads[0], reads[1]);
    return ir::Values{
        cast(model.settings.normalizes && !model.is_pooled ? unit_vectors(vectors) : vectors,
             DType::Float32)};
  };
  Tensor all;
  infer_batches(model.model, loader, "embeddings of texts", {model.output, "attention_mask"}, pool,
                [&](std::span<const int64_t> rows, const std::vector<Tensor>& results) {
                  const Tensor& part = results[0];
                  const int64_t count = std::ssize(rows), texts = part.shape()[0] / count,
                                width = part.size() / part.shape()[0];
                  if (!all.defined()) all = Tensor(DType::Float32, {texts * loader.size(), width});
                  for (int64_t i = 0; i < texts * count; ++i) {
                    const int64_t place = std::ranges::lower_bound(loader.rows(), rows[i % count]) -
                                          loader.rows().begin();
                    std::copy_n(part.data<float>() + i * width, width,
                                all.data<float>() + (i / count * loader.size() + place) * width);
                  }
                });
  return all;
}

void measure_embeddings(Model::State& model, const data::Loader& loader, Findings& /*findings*/,
                        Metrics& metrics) {
  if (loader.samples().kind != data::Samples::OfText) return;
  const ir::Evaluator& evaluator = evaluator_on(model.device.host());
  ir::Graph graph(evaluator);
  const ir::Value vectors = unit_vectors(graph.constant(embeddings_of(TextModel(model), loader)));
  const Tensor labels = loader.all_labels();
  if (labels.rank() == 1) return measure_spearman(vectors, labels, metrics);
  measure_retrieval(graph.known(vectors).contiguous(), labels, evaluator, metrics);
}

Loss embedding_loss(Model::State& state) {
  if (!takes_tokens(state) || !state.folder || !state.folder->has_tokenizer())
    return {"contrastive", {}};
  const TextModel model(state);
  return Loss("ranking", {{"output", model.output},
                          {"pooling", model.is_pooled ? "mean" : model.settings.pooling}});
}

void predict_embedding(const Answer& answer, Prediction& prediction) {
  prediction.emplace_back("embedding",
                          std::vector<double>(answer.part(0).begin(), answer.part(0).end()));
}

void predict_embeddings(const RowJob& job, std::vector<Prediction>& predictions) {
  const Tensor all = embeddings_of(
      job.model(), data::Loader(read_pairs(job, {.inputs = job.model().model.inputs})));
  for (int64_t i = 0; i < std::ssize(predictions); ++i)
    predict_embedding({{&all, 1}, i, {}, {}, {}}, predictions[i]);
}

}  // namespace

const Task kEmbedding{
    .name = "embedding",
    .kinds = {TextModel::Encoder},
    .is_likely =
        [](const RowJob& job) {
          const std::vector<std::string>& labels = job.rows.label_keys();
          return job.rows.text_keys().size() > 1 && (labels.empty() || labels[0] == "score");
        },
    .read = read_pairs,
    .loss = embedding_loss,
    .measure = measure_embeddings,
    .decode =
        [](const ir::Values& reads) {
          return ir::Values{cast(
              pooled("mean", reads[0], reads.size() > 1 ? reads[1] : ir::Value()), DType::Float32)};
        },
    .predict = predict_embedding,
    .predict_rows = predict_embeddings};

}  // namespace onnxgrad
