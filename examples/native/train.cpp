// Trains a model on a file or a folder of images: train MODEL DATA OUTPUT
#include <iostream>
#include <onnxgrad/onnxgrad.hpp>

namespace og = onnxgrad;

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: " << argv[0] << " MODEL DATA OUTPUT\n";
    return 2;
  }
  og::Model model = og::load(argv[1]);
  const og::Dataset data{.path = argv[2]};
  model.fit_head(data);
  og::Trainer trainer(model, {.optimizer = og::AdamW{.lr = 0.01}});
  for (const og::Metrics& epoch :
       trainer.fit(data, {.epochs = 10, .progress = false, .validation_share = 0.1}))
    std::cout << "epoch " << epoch.at("epoch") << ": val_loss " << epoch.at("val_loss") << '\n';
  trainer.export_model(argv[3]);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
