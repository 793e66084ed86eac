// Checks and guards, each run by one block. The first that fails writes its number to `status`, and
// the value that it saw to `evidence`. Kernels that write state then do nothing.

/// The first index that `is_wrong`, or `count` if there is none or an earlier check has failed.
template <class Status, class IsWrong>
DEVICE Index first_wrong(Status status, Index count, IsWrong is_wrong) {
  Index index = status[0] != 0 ? count : Index(threadIdx.x);
  while (index < count && !is_wrong(index)) index += blockDim.x;
  return across_row<Index, Min<Index>>(Min(index, count));
}

template <class Status, class X, class Evidence>
DEVICE void check(Status status, Index number, Index count, X x, double lowest, double highest,
                  Evidence evidence) {
  const Index found = first_wrong(
      status, count, [&](Index i) { return !(double(x[i]) >= lowest && double(x[i]) <= highest); });
  if (found == count || threadIdx.x != 0) return;
  evidence.set(0, double(x[found]));
  status.set(0, number);
}

template <class Status, class Bytes>
DEVICE void guard(Status status, Index number, Index count, Bytes x, Bytes expected,
                  Bytes evidence) {
  if (first_wrong(status, count, [&](Index i) { return x[i] != expected[i]; }) == count) return;
  EACH_COLUMN(i, count) evidence.set(i, x[i]);
  if (threadIdx.x == 0) status.set(0, number);
}
