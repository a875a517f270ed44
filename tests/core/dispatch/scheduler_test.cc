#include "core/dispatch/scheduler.h"

#include "tests/support/testing.h"

namespace torchd::test {
namespace {

using absl::Milliseconds;
using testing::ElementsAre;
using testing::IsEmpty;

class SchedulerTest : public testing::Test {
 protected:
  Job* Add(Queue& queue, const char* key = "", int64_t rows = 1, absl::Duration max_wait = {}) {
    Job& job = jobs_.emplace_back(Job{.queue = &queue,
                                      .max_queue = 1000,
                                      .arrival = now_,
                                      .batch_key = key,
                                      .rows = rows,
                                      .max_rows = 4,
                                      .max_wait = max_wait});
    EXPECT_THAT(scheduler_.Add(job, evicted_), IsOk());
    return &job;
  }

  std::vector<Job*> Take() {
    std::vector<Job*> batch;
    due_ = scheduler_.Take(now_, batch);
    return batch;
  }

  absl::Time now_ = absl::FromUnixSeconds(1000);
  absl::Time due_;
  Queue a_;
  Queue b_;
  std::deque<Job> jobs_;
  std::vector<Job*> evicted_;
  Scheduler scheduler_{100};
};

TEST_F(SchedulerTest, AJobThatIsRefusedEvictsNoOther) {
  const auto add = [&](size_t bytes, int32_t priority) {
    return scheduler_.Add(
        jobs_.emplace_back(Job{.queue = &a_, .max_queue = 9, .bytes = bytes, .priority = priority}),
        evicted_);
  };
  ASSERT_THAT(add(70, 2), IsOk());
  ASSERT_THAT(add(10, 0), IsOk());
  ASSERT_THAT(add(10, 0), IsOk());
  EXPECT_TRUE(absl::IsResourceExhausted(add(50, 1)));
  EXPECT_THAT(evicted_, IsEmpty());
  for (size_t i = 0; i < 3; ++i) EXPECT_THAT(Take(), testing::ElementsAre(&jobs_[i]));
}

TEST_F(SchedulerTest, ABatchOfTextsIsBoundedByTokensAndLeavesAShareForIdleWorkers) {
  for (const int64_t tokens : {600, 100, 100, 100, 100, 100, 100, 100, 100, 100}) {
    Job& job = jobs_.emplace_back(Job{.queue = &a_, .max_queue = 99, .batch_key = "text"});
    job.max_rows = 64;
    job.tokens = tokens;
    job.max_tokens = 512;
    ASSERT_THAT(scheduler_.Add(job, evicted_), IsOk());
  }
  EXPECT_THAT(Take(), ElementsAre(&jobs_[0]));
  EXPECT_EQ(Take().size(), 5U);
  std::vector<Job*> batch;
  scheduler_.Take(now_, batch, true, false, /*idle_workers=*/2);
  EXPECT_EQ(batch.size(), 2U);
}

TEST_F(SchedulerTest, AtTenTimesItsCapacityItTakesOnlyWhatItCanAnswerInTime) {
  constexpr absl::Duration kRun = Milliseconds(10);
  int refused = 0;
  int in_time = 0;
  for (int step = 0; step < 10'000; ++step, now_ += kRun / 10) {
    Job& job = jobs_.emplace_back(
        Job{.queue = &a_, .max_queue = 1024, .arrival = now_, .due = now_ + Milliseconds(500)});
    refused += absl::IsResourceExhausted(scheduler_.Add(job, evicted_)) ? 1 : 0;
    if (step % 10 != 0) continue;
    in_time += now_ + kRun <= Take().at(0)->due ? 1 : 0;
    Scheduler::Charge(a_, kRun);
  }
  EXPECT_GT(in_time, 950);
  EXPECT_GT(refused, 8900);

  // It holds against neither a higher priority, nor a later deadline, nor a later time.
  const auto add = [&](int32_t priority, absl::Duration time) {
    return scheduler_.Add(jobs_.emplace_back(Job{.queue = &a_,
                                                 .max_queue = 1024,
                                                 .arrival = now_,
                                                 .priority = priority,
                                                 .due = now_ + time}),
                          evicted_);
  };
  EXPECT_THAT(add(0, 2 * kRun), Fails(absl::StatusCode::kResourceExhausted, "its deadline"));
  EXPECT_THAT(add(1, 2 * kRun), IsOk());
  EXPECT_THAT(add(0, absl::Seconds(1)), IsOk());
  while (!Take().empty()) Scheduler::Charge(a_, kRun);
  for (int second = 0; second < 10; ++second, now_ += absl::Seconds(1)) {
    EXPECT_THAT(add(0, 2 * kRun), IsOk());
    Take();
    Scheduler::Charge(a_, kRun);
  }
  for (int i = 0; i < 100; ++i) EXPECT_THAT(add(0, 2 * kRun), IsOk());
}

TEST_F(SchedulerTest, ABackgroundQueueGoesLastHoweverLittleItHasUsed) {
  Queue background(/*is_background=*/true);
  Job* copy = Add(background);
  Scheduler::Charge(a_, absl::Hours(1));
  Job* live = Add(a_);
  EXPECT_THAT(Take(), ElementsAre(live));
  std::vector<Job*> batch;
  scheduler_.Take(now_, batch, /*allow_background=*/false);
  EXPECT_THAT(batch, IsEmpty());
  EXPECT_THAT(Take(), ElementsAre(copy));
}

TEST_F(SchedulerTest, ByDefaultABatchIsWhateverIsWaiting) {
  Job* job = Add(a_, "k");
  EXPECT_THAT(Take(), ElementsAre(job));
  EXPECT_THAT(Take(), IsEmpty());
  EXPECT_EQ(due_, absl::InfiniteFuture());
}

TEST_F(SchedulerTest, ABatchTakesCompatibleJobsThatFitAndLeavesTheRestInOrder) {
  const std::array jobs = {Add(a_, "k", 2), Add(a_, "other"), Add(a_, "k", 3),
                           Add(a_, "k"),    Add(a_),          Add(a_)};
  EXPECT_THAT(Take(), ElementsAre(jobs[0], jobs[3]));
  for (const size_t i : {1, 2, 4, 5}) EXPECT_THAT(Take(), ElementsAre(jobs[i]));
}

TEST_F(SchedulerTest, ABatchWaitsNoLongerThanItsOldestJobMayAndHoldsUpNoOtherModel) {
  Job* first = Add(a_, "k", 1, Milliseconds(5));
  now_ += Milliseconds(4);
  Job* second = Add(a_, "k", 1, Milliseconds(5));
  Job* other = Add(b_);
  EXPECT_THAT(Take(), ElementsAre(other));
  EXPECT_THAT(Take(), IsEmpty());
  EXPECT_EQ(due_, now_ + Milliseconds(1));
  now_ = due_;
  EXPECT_THAT(Take(), ElementsAre(first, second));
}

TEST_F(SchedulerTest, AFullBatchDoesNotWait) {
  const std::array jobs = {Add(a_, "k", 3, Milliseconds(5)), Add(a_, "k", 1, Milliseconds(5))};
  EXPECT_THAT(Take(), ElementsAre(jobs[0], jobs[1]));
}

TEST_F(SchedulerTest, ABatchThatIsFillingHoldsUpNoOtherOfItsModel) {
  Add(a_, "k", 1, Milliseconds(5));
  const std::array jobs = {Add(a_, "full", 2, Milliseconds(5)), Add(a_),
                           Add(a_, "full", 2, Milliseconds(5))};
  EXPECT_THAT(Take(), ElementsAre(jobs[1]));
  EXPECT_THAT(Take(), ElementsAre(jobs[0], jobs[2]));
  EXPECT_THAT(Take(), IsEmpty());
}

TEST_F(SchedulerTest, ModelsShareTheWorkersTimeAndIdlenessEarnsNoCredit) {
  for (int i = 0; i < 200; ++i) Add(a_);
  for (int i = 0; i < 100; ++i) Scheduler::Charge(*Take()[0]->queue, Milliseconds(10));
  for (int i = 0; i < 200; ++i) Add(b_);
  int slow_runs = 0;
  for (int i = 0; i < 110; ++i) {
    Queue& queue = *Take()[0]->queue;
    slow_runs += &queue == &a_ ? 1 : 0;
    Scheduler::Charge(queue, Milliseconds(&queue == &a_ ? 10 : 1));
  }
  EXPECT_NEAR(slow_runs, 10, 1);
}

TEST_F(SchedulerTest, ARemovedJobGivesBackItsPlaceAndBytes) {
  Job first{.queue = &a_, .max_queue = 1, .bytes = 80};
  Job same_queue{.queue = &a_, .max_queue = 1};
  Job large{.queue = &b_, .bytes = 30};
  ASSERT_THAT(scheduler_.Add(first, evicted_), IsOk());
  EXPECT_THAT(scheduler_.Add(same_queue, evicted_),
              Fails(absl::StatusCode::kResourceExhausted, "max_queue"));
  EXPECT_THAT(scheduler_.Add(large, evicted_),
              Fails(absl::StatusCode::kResourceExhausted, "100 B"));
  EXPECT_TRUE(scheduler_.Remove(first));
  EXPECT_FALSE(scheduler_.Remove(first));
  EXPECT_THAT(scheduler_.Add(same_queue, evicted_), IsOk());
  EXPECT_THAT(scheduler_.Add(large, evicted_), IsOk());
}

TEST_F(SchedulerTest, APaddedBatchTakesTheNearestLengths) {
  std::vector<Job*> jobs;
  for (const int64_t length : {100, 10, 98, 60, 103, 12}) {
    jobs.push_back(Add(a_, "k"));
    jobs.back()->length = length;
  }
  EXPECT_THAT(Take(), ElementsAre(jobs[0], jobs[2], jobs[4]));
  EXPECT_THAT(Take(), ElementsAre(jobs[1], jobs[5]));
  EXPECT_THAT(Take(), ElementsAre(jobs[3]));
}

TEST_F(SchedulerTest, EqualPrioritiesKeepTheirOrderAndAStreamsJobNeverGivesWay) {
  Job of_stream{.queue = &a_, .max_queue = 3, .priority = -5, .must_run = true};
  Job usual{.queue = &a_, .max_queue = 3};
  Job urgent{.queue = &a_, .max_queue = 3, .priority = 1};
  Job as_urgent = urgent;
  Job too_late = urgent;
  for (Job* job : {&of_stream, &usual, &urgent, &as_urgent})
    ASSERT_THAT(scheduler_.Add(*job, evicted_), IsOk());
  EXPECT_THAT(scheduler_.Add(too_late, evicted_),
              Fails(absl::StatusCode::kResourceExhausted, "max_queue"));
  EXPECT_THAT(evicted_, ElementsAre(&usual));
  for (Job* job : {&urgent, &as_urgent, &of_stream}) EXPECT_THAT(Take(), ElementsAre(job));
}

TEST_F(SchedulerTest, AQueueAtItsMaxWorkersWaitsForOneOfThem) {
  const std::array jobs = {Add(a_), Add(a_)};
  for (Job* job : jobs) job->max_workers = 1;
  EXPECT_THAT(Take(), ElementsAre(jobs[0]));
  EXPECT_THAT(Take(), IsEmpty());
  Scheduler::Charge(a_, Milliseconds(1));
  EXPECT_THAT(Take(), ElementsAre(jobs[1]));
}

}  // namespace
}  // namespace torchd::test
