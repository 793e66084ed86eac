// The losses that belong to one task each, and are defined in its file. losses.cpp lists them.
#pragma once

#include "train/losses/losses.hpp"

namespace onnxgrad {

Score segmentation_score(const LossInputs& given);
std::vector<std::string> segmentation_reads(const onnx::GraphProto& graph,
                                            const std::string& output);
Score detection_score(const LossInputs& given);
std::vector<std::string> detection_reads(const onnx::GraphProto& graph, const std::string& output);

}  // namespace onnxgrad
