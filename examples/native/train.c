/* Trains a model on a file or a folder of images: train MODEL DATA OUTPUT
 *
 *   cc train.c $(pkg-config --cflags --libs onnxgrad) -o train */
#include <onnxgrad/onnxgrad.h>
#include <stdio.h>
#include <stdlib.h>

static void check(onnxgrad_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "error: %s\n", onnxgrad_error_message(error));
  onnxgrad_error_release(error);
  exit(1);
}

static void print_epoch(const onnxgrad_tensors* metrics, void* stream) {
  double epoch = 0, loss = 0;
  check(onnxgrad_tensors_number(metrics, "epoch", &epoch));
  check(onnxgrad_tensors_number(metrics, "val_loss", &loss));
  fprintf(stream, "epoch %g: val_loss %g\n", epoch, loss);
}

int main(int argc, char** argv) {
  if (argc != 4) {
    fprintf(stderr, "usage: %s MODEL DATA OUTPUT\n", argv[0]);
    return 2;
  }
  onnxgrad_model* model = NULL;
  onnxgrad_data* data = NULL;
  check(onnxgrad_model_load(argv[1], NULL, &model));
  check(onnxgrad_data_from_path(argv[2], NULL, &data));
  check(onnxgrad_model_fit_head(model, data, 0));

  onnxgrad_options* method = NULL;
  onnxgrad_trainer* trainer = NULL;
  check(onnxgrad_options_create(&method));
  check(onnxgrad_options_set(method, "optimizer", "adamw"));
  check(onnxgrad_options_set(method, "lr", "0.01"));
  check(onnxgrad_trainer_create(model, method, &trainer));

  onnxgrad_options* run = NULL;
  check(onnxgrad_options_create(&run));
  check(onnxgrad_options_set(run, "epochs", "10"));
  check(onnxgrad_options_set(run, "validation", "0.1"));
  check(onnxgrad_options_set(run, "quiet", "true"));
  check(onnxgrad_trainer_fit(trainer, data, NULL, run, print_epoch, stdout, NULL));
  check(onnxgrad_trainer_export(trainer, argv[3]));

  onnxgrad_options_release(run);
  onnxgrad_options_release(method);
  onnxgrad_trainer_release(trainer);
  onnxgrad_data_release(data);
  onnxgrad_model_release(model);
  return 0;
}
