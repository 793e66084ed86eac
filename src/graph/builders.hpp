// Every function that builds graphs.
#pragma once

#include "graph/attention.hpp"
#include "graph/dense.hpp"
#include "graph/elementwise.hpp"
#include "graph/host_calls.hpp"
#include "graph/indexing.hpp"
#include "graph/lists.hpp"
#include "graph/normalizing.hpp"
#include "graph/recurrent.hpp"
#include "graph/reductions.hpp"
#include "graph/views.hpp"
#include "graph/windows.hpp"
