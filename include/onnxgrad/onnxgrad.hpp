// All of the C++ library.
#pragma once

#include "onnxgrad/builder.hpp"
#include "onnxgrad/data.hpp"
#include "onnxgrad/error.hpp"
#include "onnxgrad/losses.hpp"
#include "onnxgrad/model.hpp"
#include "onnxgrad/model_copy.hpp"
#include "onnxgrad/operators.hpp"
#include "onnxgrad/optimizers.hpp"
#include "onnxgrad/threads.hpp"
#include "onnxgrad/trainer.hpp"
