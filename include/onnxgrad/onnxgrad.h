/* The C interface, which stays the same from one release to the next, but for additions.
 *
 * - A call that can fail returns an error, or NULL if all went well. It then has changed nothing
 *   but its results, which it sets to NULL.
 * - Each handle has one owner, and one release function, which also takes NULL. Handles do not
 *   depend on each other: a trainer keeps its model alive.
 * - Text is UTF-8. What is passed in is copied. A pointer that a handle gives lasts until that
 *   handle is changed or released.
 * - Separate handles can be used from separate threads. Calls on one model or trainer take turns.
 */
#ifndef ONNXGRAD_ONNXGRAD_H
#define ONNXGRAD_ONNXGRAD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

typedef struct onnxgrad_error onnxgrad_error;
typedef struct onnxgrad_options onnxgrad_options;
typedef struct onnxgrad_bytes onnxgrad_bytes;
typedef struct onnxgrad_names onnxgrad_names;
typedef struct onnxgrad_tensors onnxgrad_tensors;
typedef struct onnxgrad_data onnxgrad_data;
typedef struct onnxgrad_tokenizer onnxgrad_tokenizer;
typedef struct onnxgrad_model onnxgrad_model;
typedef struct onnxgrad_trainer onnxgrad_trainer;

/* Such as "0.1.0". */
const char* onnxgrad_version(void);
/* 0 restores the default, which is the number of cores that the process may use. */
onnxgrad_error* onnxgrad_set_threads(int32_t count);

/* ---- Errors */

enum { ONNXGRAD_FAILED = 1, ONNXGRAD_CANCELLED = 2, ONNXGRAD_OUT_OF_MEMORY = 3 };

/* 0 and "" for NULL. */
int32_t onnxgrad_error_code(const onnxgrad_error* error);
const char* onnxgrad_error_message(const onnxgrad_error* error);
void onnxgrad_error_release(onnxgrad_error* error);

/* ---- Options
 *
 * The keys are the command line's flags, with hyphens or underscores, as in "batch_size". Those
 * that have a function here are left out. A flag without a value takes "true". A key for a list
 * adds one entry each time. Wherever options are taken, NULL gives the defaults, and a key that is
 * for another call is an error. */

onnxgrad_error* onnxgrad_options_create(onnxgrad_options** options);
onnxgrad_error* onnxgrad_options_set(onnxgrad_options* options, const char* key, const char* value);
void onnxgrad_options_release(onnxgrad_options* options);

/* ---- Results */

const void* onnxgrad_bytes_data(const onnxgrad_bytes* bytes);
size_t onnxgrad_bytes_size(const onnxgrad_bytes* bytes);
void onnxgrad_bytes_release(onnxgrad_bytes* bytes);

size_t onnxgrad_names_count(const onnxgrad_names* names);
/* NULL past the end. */
const char* onnxgrad_names_at(const onnxgrad_names* names, size_t index);
void onnxgrad_names_release(onnxgrad_names* names);

/* ---- Tensors by name: a batch, outputs, weights, gradients or metrics. All are row-major. */

/* These are ONNX's numbers, and its others work too. An element of under 8 bits has a byte. */
enum {
  ONNXGRAD_FLOAT32 = 1,
  ONNXGRAD_UINT8 = 2,
  ONNXGRAD_INT8 = 3,
  ONNXGRAD_INT32 = 6,
  ONNXGRAD_INT64 = 7,
  ONNXGRAD_BOOL = 9,
  ONNXGRAD_FLOAT16 = 10,
  ONNXGRAD_FLOAT64 = 11,
  ONNXGRAD_BFLOAT16 = 16
};

onnxgrad_error* onnxgrad_tensors_create(onnxgrad_tensors** tensors);
/* Adds one, or replaces it. `bytes` must be the size that its type and shape give. */
onnxgrad_error* onnxgrad_tensors_set(onnxgrad_tensors* tensors, const char* name, int32_t dtype,
                                     const int64_t* shape, size_t rank, const void* data,
                                     size_t bytes);
typedef void (*onnxgrad_on_release)(void* context);
/* The same without a copy. `data` must be aligned for its type, and stay as it is during each call
 * that reads it. Once no handle needs it, or if this fails, any thread calls `release`, which may
 * be NULL. */
onnxgrad_error* onnxgrad_tensors_borrow(onnxgrad_tensors* tensors, const char* name, int32_t dtype,
                                        const int64_t* shape, size_t rank, const void* data,
                                        size_t bytes, onnxgrad_on_release release, void* context);
/* Results that are not wanted may be NULL. */
onnxgrad_error* onnxgrad_tensors_get(const onnxgrad_tensors* tensors, const char* name,
                                     int32_t* dtype, const int64_t** shape, size_t* rank,
                                     const void** data, size_t* bytes);
/* The last element, whatever its type. Of a history, that is the last epoch's. */
onnxgrad_error* onnxgrad_tensors_number(const onnxgrad_tensors* tensors, const char* name,
                                        double* number);
/* The tensors' names, sorted. */
onnxgrad_error* onnxgrad_tensors_names(const onnxgrad_tensors* tensors, onnxgrad_names** names);
void onnxgrad_tensors_release(onnxgrad_tensors* tensors);

/* ---- Data to train and evaluate on */

/* A file of arrays, a table, texts or images, as the command takes them. It is read when it is
 * used. Takes "label", "mean" and the other options for data. */
onnxgrad_error* onnxgrad_data_from_path(const char* path, const onnxgrad_options* options,
                                        onnxgrad_data** data);
/* Whole arrays, with one row for each sample. */
onnxgrad_error* onnxgrad_data_from_tensors(const onnxgrad_tensors* tensors, onnxgrad_data** data);
void onnxgrad_data_release(onnxgrad_data* data);

/* ---- Tokenizers */

/* `path` is a folder that holds a tokenizer.json, or that file. */
onnxgrad_error* onnxgrad_tokenizer_load(const char* path, onnxgrad_tokenizer** tokenizer);
/* The ids, as int64_t, of `size` bytes of text. They are never padded or cut. */
onnxgrad_error* onnxgrad_tokenizer_encode(const onnxgrad_tokenizer* tokenizer, const char* text,
                                          size_t size, int add_special_tokens,
                                          onnxgrad_bytes** ids);
onnxgrad_error* onnxgrad_tokenizer_decode(const onnxgrad_tokenizer* tokenizer, const int64_t* ids,
                                          size_t count, int skip_special_tokens,
                                          onnxgrad_bytes** text);
/* The text that the chat template gives for `count` turns, each with a role and a content. */
onnxgrad_error* onnxgrad_tokenizer_chat(const onnxgrad_tokenizer* tokenizer,
                                        const char* const* roles, const char* const* contents,
                                        size_t count, int add_generation_prompt,
                                        onnxgrad_bytes** text);
/* The largest id, plus one. */
int64_t onnxgrad_tokenizer_size(const onnxgrad_tokenizer* tokenizer);
void onnxgrad_tokenizer_release(onnxgrad_tokenizer* tokenizer);

/* ---- Models */

/* `path` is an .onnx file, or a folder that holds one. Both take "device", "class_names",
 * "max_memory" and the other options for a model. */
onnxgrad_error* onnxgrad_model_load(const char* path, const onnxgrad_options* options,
                                    onnxgrad_model** model);
onnxgrad_error* onnxgrad_model_load_bytes(const void* bytes, size_t size,
                                          const onnxgrad_options* options, onnxgrad_model** model);
/* Writes the same graph, with the current weights. */
onnxgrad_error* onnxgrad_model_save(const onnxgrad_model* model, const char* path);
onnxgrad_error* onnxgrad_model_save_bytes(const onnxgrad_model* model, onnxgrad_bytes** bytes);

/* `kind` is "inputs", "outputs", "parameters", "state" or "classes". */
onnxgrad_error* onnxgrad_model_names(const onnxgrad_model* model, const char* kind,
                                     onnxgrad_names** names);
/* What the file declares about an input or output. An open size is -1, an unknown type 0, and an
 * unknown shape NULL. Results that are not wanted may be NULL. */
onnxgrad_error* onnxgrad_model_declared(const onnxgrad_model* model, const char* name,
                                        int32_t* dtype, const int64_t** shape, size_t* rank);

/* Copies of the named weights, or with none named of the whole state: the parameters, the running
 * statistics and any adapters. */
onnxgrad_error* onnxgrad_model_get(const onnxgrad_model* model, const char* const* names,
                                   size_t count, onnxgrad_tensors** weights);
/* Replaces all of `weights`, or none. */
onnxgrad_error* onnxgrad_model_set(onnxgrad_model* model, const onnxgrad_tensors* weights);

/* Gives the named tensors, or with none named the model's outputs. */
onnxgrad_error* onnxgrad_model_run(onnxgrad_model* model, const onnxgrad_tensors* inputs,
                                   const char* const* names, size_t count,
                                   onnxgrad_tensors** outputs);
/* The gradients of `run` for the named float inputs and initializers, or else the parameters. */
onnxgrad_error* onnxgrad_model_vjp(onnxgrad_model* model, const onnxgrad_tensors* inputs,
                                   const onnxgrad_tensors* output_gradients,
                                   const char* const* names, size_t count,
                                   onnxgrad_tensors** gradients);

onnxgrad_error* onnxgrad_model_replace_head(onnxgrad_model* model, int64_t classes, uint64_t seed);
/* Gives it the head that the data's classes need, if it lacks that. `fit` does so too. */
onnxgrad_error* onnxgrad_model_fit_head(onnxgrad_model* model, const onnxgrad_data* data,
                                        uint64_t seed);
onnxgrad_error* onnxgrad_model_tie(onnxgrad_model* model, const char* kept, const char* copy);

/* Gets each piece of a reply, in UTF-8 and without a NUL. Any result but 0 ends the call with
 * ONNXGRAD_CANCELLED. */
typedef int (*onnxgrad_on_text)(const char* piece, size_t size, void* context);
/* A language model's reply, in UTF-8. It takes "max_tokens", "temperature", "top_k", "top_p" and
 * "seed". `options`, `on_text` and `context` may be NULL. */
onnxgrad_error* onnxgrad_model_generate(onnxgrad_model* model, const char* prompt,
                                        const onnxgrad_options* options, onnxgrad_on_text on_text,
                                        void* context, onnxgrad_bytes** reply);
/* The same after `count` turns of a chat. */
onnxgrad_error* onnxgrad_model_chat(onnxgrad_model* model, const char* const* roles,
                                    const char* const* contents, size_t count,
                                    const onnxgrad_options* options, onnxgrad_on_text on_text,
                                    void* context, onnxgrad_bytes** reply);
/* From the tokenizer.json beside the model. */
onnxgrad_error* onnxgrad_model_tokenizer(const onnxgrad_model* model,
                                         onnxgrad_tokenizer** tokenizer);
/* A line of JSON for each sample. `options` takes "threshold", and may be NULL. */
onnxgrad_error* onnxgrad_model_predict(onnxgrad_model* model, const onnxgrad_data* data,
                                       const onnxgrad_options* options, onnxgrad_bytes** lines);
onnxgrad_error* onnxgrad_model_predict_texts(onnxgrad_model* model, const char* const* texts,
                                             size_t count, const onnxgrad_options* options,
                                             onnxgrad_bytes** lines);
void onnxgrad_model_release(onnxgrad_model* model);

/* ---- Trainers */

/* Takes the options for the loss, the optimizer, the step, what to train, the precision and
 * replicas. The loss "none" is for updates from `output_gradients` alone. */
onnxgrad_error* onnxgrad_trainer_create(onnxgrad_model* model, const onnxgrad_options* options,
                                        onnxgrad_trainer** trainer);
/* One update, and the loss before it. `output_gradients` and `loss` may be NULL. */
onnxgrad_error* onnxgrad_trainer_step(onnxgrad_trainer* trainer, const onnxgrad_tensors* batch,
                                      const onnxgrad_tensors* output_gradients, double* loss);
/* The gradients that `step` would use. Nothing changes. */
onnxgrad_error* onnxgrad_trainer_gradients(onnxgrad_trainer* trainer, const onnxgrad_tensors* batch,
                                           const onnxgrad_tensors* output_gradients,
                                           onnxgrad_tensors** gradients);

/* Is called on the thread of `fit`. It does not own `metrics`. */
typedef void (*onnxgrad_on_epoch)(const onnxgrad_tensors* metrics, void* context);

/* Takes "epochs", "batch_size", "validation" and the other options for a run. The history has a
 * float64 for each epoch under "epoch", "loss", "val_loss" and so on. All but the first two
 * arguments may be NULL. If it fails, the updates until then stay. */
onnxgrad_error* onnxgrad_trainer_fit(onnxgrad_trainer* trainer, const onnxgrad_data* data,
                                     const onnxgrad_data* validation,
                                     const onnxgrad_options* options, onnxgrad_on_epoch on_epoch,
                                     void* context, onnxgrad_tensors** history);
/* After each batch of a later `fit`, `on_batch` gets "epoch", "epochs", "batch", "batches" and the
 * epoch's "loss" so far. NULL ends that. */
onnxgrad_error* onnxgrad_trainer_watch(onnxgrad_trainer* trainer, onnxgrad_on_epoch on_batch,
                                       void* context);
/* Gives "loss", and "accuracy" if there are classes. Takes "batch_size". */
onnxgrad_error* onnxgrad_trainer_evaluate(onnxgrad_trainer* trainer, const onnxgrad_data* data,
                                          const onnxgrad_options* options,
                                          onnxgrad_tensors** metrics);
/* From any thread: ends the running `fit` or `evaluate`, or else the next, between two batches and
 * with ONNXGRAD_CANCELLED. `fit` first saves its checkpoint, if it has one. */
void onnxgrad_trainer_cancel(onnxgrad_trainer* trainer);
/* Takes back a cancellation that no call has heeded. */
void onnxgrad_trainer_uncancel(onnxgrad_trainer* trainer);

/* Checkpoints. Restoring loads all of one, or nothing. */
onnxgrad_error* onnxgrad_trainer_save(const onnxgrad_trainer* trainer, const char* path);
onnxgrad_error* onnxgrad_trainer_save_bytes(const onnxgrad_trainer* trainer,
                                            onnxgrad_bytes** bytes);
onnxgrad_error* onnxgrad_trainer_restore(onnxgrad_trainer* trainer, const char* path);
onnxgrad_error* onnxgrad_trainer_restore_bytes(onnxgrad_trainer* trainer, const void* bytes,
                                               size_t size);
/* Standard ONNX, ready for inference: a folder if the model came from one, or if `path` ends in a
 * slash, unless it ends in ".onnx". */
onnxgrad_error* onnxgrad_trainer_export(const onnxgrad_trainer* trainer, const char* path);
onnxgrad_error* onnxgrad_trainer_export_bytes(const onnxgrad_trainer* trainer,
                                              onnxgrad_bytes** bytes);

/* `key` is "steps", "skipped_steps", "nonfinite_steps", "loss_scale", "lr", "arena_bytes", "rank"
 * or "replicas". */
onnxgrad_error* onnxgrad_trainer_get(const onnxgrad_trainer* trainer, const char* key,
                                     double* value);
/* Ends any schedule. */
onnxgrad_error* onnxgrad_trainer_set_lr(onnxgrad_trainer* trainer, double lr);
/* Forgets the optimizer's state. */
onnxgrad_error* onnxgrad_trainer_reset(onnxgrad_trainer* trainer);
void onnxgrad_trainer_release(onnxgrad_trainer* trainer);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif
#endif
