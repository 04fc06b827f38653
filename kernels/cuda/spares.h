// Which experts the spares serve, and which slots go to them. kernels/cpu includes this too, so
// every device makes the same plan. unicomm.plugin.Kernels documents the operands.
#pragma once

#ifdef __CUDACC__
#define ANY_DEVICE __device__
#else
#define ANY_DEVICE
#endif

// `Int` has 64 bits. A loan's number is `borrower * spares + spare`.
template <class Int>
struct Loans {
  Int* table;
  Int ranks, local, spares;

  ANY_DEVICE Int count() const { return ranks * spares; }
  ANY_DEVICE Int& expert(Int loan) const { return table[loan]; }
  ANY_DEVICE Int& rows(Int loan) const { return table[count() + loan]; }
  ANY_DEVICE Int& first(Int loan) const { return table[2 * count() + loan]; }

  // Who serves a slot with this id, at this place among the rank's sorted slots.
  ANY_DEVICE int server(int id, int place) const {
    if (id < 0) return -1;
    for (Int rank = 0; rank < ranks; ++rank)
      for (Int spare = 0, loan = rank * spares; spare < spares && expert(loan) >= 0;
           ++spare, ++loan)
        if (expert(loan) == id && first(loan) <= place && place - first(loan) < rows(loan))
          return rank * (local + spares) + local + spare;
    return id + id / int(local) * spares;
  }
};

// The stages run in this order. The calls within one are independent.
template <class Int>
struct LoanPlanner {
  Loans<Int> loans;
  const Int* counts;
  Int* scratch;  // a word for each expert, and two for each rank

  ANY_DEVICE Int experts() const { return loans.ranks * loans.local; }
  ANY_DEVICE Int* kept() const { return scratch; }
  ANY_DEVICE Int* load() const { return scratch + experts(); }
  ANY_DEVICE Int* borrowed() const { return load() + loans.ranks; }

  ANY_DEVICE void count_expert(Int expert) const {
    Int total = 0;
    for (Int rank = 0; rank < loans.ranks; ++rank) total += counts[rank * experts() + expert];
    kept()[expert] = total;
  }

  ANY_DEVICE void count_rank(Int rank) const {
    Int total = 0;
    for (Int i = 0; i < loans.local; ++i) total += kept()[rank * loans.local + i];
    load()[rank] = total;
    borrowed()[rank] = 0;
    for (Int loan = rank * loans.spares; loan < (rank + 1) * loans.spares; ++loan) {
      loans.expert(loan) = -1;
      loans.rows(loan) = loans.first(loan) = 0;
    }
  }

  // The busiest rank lends its largest expert to the idlest rank with a spare, which fills up to
  // the mean. A lender that falls below the mean may then borrow.
  ANY_DEVICE void lend(Int slack) const {
    Int total = 0;
    for (Int rank = 0; rank < loans.ranks; ++rank) total += load()[rank];
    const Int mean = (total + loans.ranks - 1) / loans.ranks;
    for (;;) {
      const Int lender = largest(load(), 0, loans.ranks), borrower = idlest_with_a_spare(mean);
      if (load()[lender] <= mean + mean * slack / 100 || borrower < 0) return;
      // One lender has enough rows to fill a rank, so with a spare for each of its experts, every
      // borrower ends at the mean, and no rank stays above it.
      do lend_largest(lender, borrower, mean);
      while (loans.spares >= loans.local && load()[borrower] < mean &&
             borrowed()[borrower] < loans.spares);
    }
  }

  // Turns `first` from a place among all ranks' slots of the expert into one among this rank's.
  ANY_DEVICE void localize(Int loan, Int rank) const {
    const Int expert = loans.expert(loan);
    if (expert < 0) return;
    Int first = loans.first(loan);
    for (Int earlier = 0; earlier < rank; ++earlier) first -= counts[earlier * experts() + expert];
    for (Int earlier = 0; earlier < expert; ++earlier) first += counts[rank * experts() + earlier];
    loans.first(loan) = first;
  }

  ANY_DEVICE static Int largest(const Int* values, Int first, Int count) {
    Int best = first, most = values[first];
    for (Int i = first + 1; i < first + count; ++i)
      if (values[i] > most) best = i, most = values[i];
    return best;
  }

  ANY_DEVICE Int idlest_with_a_spare(Int below) const {
    Int best = -1;
    for (Int rank = 0; rank < loans.ranks; ++rank)
      if (borrowed()[rank] < loans.spares && load()[rank] < below) below = load()[best = rank];
    return best;
  }

  ANY_DEVICE void lend_largest(Int lender, Int borrower, Int mean) const {
    const Int expert = largest(kept(), lender * loans.local, loans.local);
    const Int room = mean - load()[borrower], rows = kept()[expert] < room ? kept()[expert] : room;
    const Int loan = borrower * loans.spares + borrowed()[borrower]++;
    load()[lender] -= rows;
    load()[borrower] += rows;
    loans.expert(loan) = expert;
    loans.rows(loan) = rows;
    loans.first(loan) = kept()[expert] -= rows;
  }
};
