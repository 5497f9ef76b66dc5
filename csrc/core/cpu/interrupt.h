// Lets Ctrl-C stop a long kernel.
#pragma once

#include <chrono>
#include <thread>

#include "core/cpu/parallel.h"

namespace pycsx {

// Workers poll is_stopped(). Only the calling thread may check Python's signals, which it does
// every kPollInterval.
class Interruptible {
 public:
  explicit Interruptible(const LaunchContext& context) : is_interrupted_(context.is_interrupted) {}

  template <typename F>
  void run(int worker_count, F&& body) {
    run_workers(worker_count, [&](int worker) {
      current() = this, ++active_count_;
      body(worker);
      --active_count_;
      while (std::this_thread::get_id() == caller_ && active_count_ > 0)
        is_stopped(), std::this_thread::yield();
    });
  }

  static bool is_stopped() {
    Interruptible& self = *current();
    if (std::this_thread::get_id() == self.caller_ && ++self.call_count_ % 8 == 0)
      self.poll_interrupt();
    return self.is_stopped_.load(std::memory_order_relaxed);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr auto kPollInterval = std::chrono::milliseconds(50);

  static Interruptible*& current() {
    static thread_local Interruptible* current;
    return current;
  }

  void poll_interrupt() {
    if (is_stopped_ || Clock::now() < next_poll_time_) return;
    is_stopped_ = is_interrupted_();
    next_poll_time_ = Clock::now() + kPollInterval;
    current() = this;  // a signal handler may have run another kernel
  }

  bool (*is_interrupted_)();
  const std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<bool> is_stopped_{false};
  std::atomic<int> active_count_{0};
  alignas(64) unsigned call_count_ = 0;
  Clock::time_point next_poll_time_ = Clock::now() + kPollInterval;
};

}  // namespace pycsx
