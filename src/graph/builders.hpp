// Every function that builds graphs.
#pragma once

#include "graph/builders/attention.hpp"
#include "graph/builders/dense.hpp"
#include "graph/builders/elementwise.hpp"
#include "graph/builders/host_calls.hpp"
#include "graph/builders/indexing.hpp"
#include "graph/builders/lists.hpp"
#include "graph/builders/normalizing.hpp"
#include "graph/builders/quantized_matmul.hpp"
#include "graph/builders/recurrent.hpp"
#include "graph/builders/reductions.hpp"
#include "graph/builders/views.hpp"
#include "graph/builders/windows.hpp"
