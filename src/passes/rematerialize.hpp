// Fitting a schedule into less memory, by running steps of the forward pass again.
#pragma once

#include "passes/schedule/schedule.hpp"

namespace onnxgrad::ir {

/// Tries to keep the temporaries that are alive at once within `budget` bytes, and passes it where
/// it must. Results keep their bits. Nothing, if it would take several times the work.
std::optional<Schedule> rematerialize(const Schedule& schedule, size_t budget);

}  // namespace onnxgrad::ir
