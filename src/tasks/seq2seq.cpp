// An encoder reads the prompt, and its decoder learns the completion by teacher forcing: its inputs
// are a start token and then the completion, one position late.
#include "tasks/task.hpp"

namespace onnxgrad {
namespace {

data::Samples read_seq2seq(const RowJob& job, const data::Wanted& wanted) {
  if (wanted.inputs.empty()) return {};
  const TextModel& model = job.model();
  // A label is a completion too, which makes such a model a classifier.
  std::vector<std::string> keys = job.rows.text_keys();
  if (keys.size() == 1 && !job.rows.label_keys().empty()) keys.push_back(job.rows.label_keys()[0]);
  if (keys.size() != 2)
    fail("each row needs a \"prompt\" and a \"completion\", or two keys that --text names");
  if (!model.settings.decoder_start_id) fail("config.json has no decoder_start_token_id");
  const int64_t max_length = model.max_length(job.dataset.max_length, 1024),
                start = *model.settings.decoder_start_id;
  std::vector<data::TokenSample> samples(job.rows.size());
  job.rows.each([&](int64_t index, const data::Json& row) {
    data::TokenSample& sample = samples[index];
    sample.texts = {model.encode(data::text_of(row, keys[0]), std::nullopt, max_length)};
    const data::Json& answer = data::field_of(row, keys[1]);
    data::Encoding target = model.encode(
        answer.is_number() ? answer.dump() : data::text_of(row, keys[1]), std::nullopt, max_length);
    sample.texts[0].was_cut = sample.texts[0].was_cut || target.was_cut;
    sample.decoder_ids = {start};
    sample.decoder_ids.insert(sample.decoder_ids.end(), target.ids.begin(), target.ids.end() - 1);
    sample.targets = std::move(target.ids);
  });
  return data::samples_of_tokens(std::move(samples), {}, model.padding, wanted);
}

}  // namespace

const Task kSeq2Seq{.name = "seq2seq",
                    .kinds = {TextModel::EncoderDecoder},
                    .is_likely = [](const RowJob& /*job*/) { return true; },
                    .read = read_seq2seq,
                    .loss = token_loss,
                    .measure = measure_perplexity,
                    .predict_rows = predict_replies};

}  // namespace onnxgrad
