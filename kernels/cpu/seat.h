// Apart from threads.h, which is also compiled for other instruction sets.
#pragma once

#include <exception>
#include <vector>

#include "wait.h"

namespace unicomm {

// One thread's place in a team that stays together for several steps.
class Seat {
 public:
  struct Team {
    // By thread: the meetings that it has come to. The caller's counts those that it has ended.
    std::vector<Counter> meetings;
    std::exception_ptr error;
  };

  Seat() = default;  // the caller alone
  Seat(Team& team, int thread, int threads) : team_(&team), thread_(thread), threads_(threads) {}

  int threads() const { return threads_; }

  // Once all threads have come, the caller runs `between`. If that throws, this returns false on
  // every thread, which must then end its work.
  template <class Between>
  bool meet(Between between) {
    if (team_ == nullptr) {
      between();
      return true;
    }
    if (arrive()) {
      try {
        between();
      } catch (...) {
        team_->error = std::current_exception();
      }
      team_->meetings[0].publish(meetings_);
    }
    return !team_->error;
  }

 private:
  // True for the caller, once all have come. The others return when it has ended the meeting.
  bool arrive();

  Team* team_ = nullptr;
  int thread_ = 0, threads_ = 1;
  uint32_t meetings_ = 0;
};

}  // namespace unicomm
