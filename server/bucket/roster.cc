#include "server/bucket/roster.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "google/protobuf/util/json_util.h"
#include "google/protobuf/util/time_util.h"

#include "core/tensor/pacer.h"

namespace torchd {
namespace {

using google::protobuf::util::TimeUtil;

constexpr std::string_view kMemberFolder = "replicas/";
constexpr int kMissedBeats = 3;
constexpr absl::Duration kClockStep = absl::Seconds(1);  // the resolution of timestamps
constexpr absl::Duration kTimeOnRoster = absl::Hours(1);
constexpr size_t kReaders = 16;

absl::Time NewestOf(const std::vector<Object>& objects) {
  return objects.empty() ? absl::InfinitePast()
                         : std::ranges::max(objects, {}, &Object::modified).modified;
}

// Reads in parallel: a thousand members in turn would take longer than a change takes to spread.
std::vector<absl::StatusOr<Bucket::Content>> GetAll(const Bucket& bucket,
                                                    const std::vector<Object>& objects) {
  std::vector<absl::StatusOr<Bucket::Content>> contents(objects.size());
  std::atomic<size_t> next = 0;
  const auto read = [&] {
    for (size_t i = next++; i < objects.size(); i = next++) {
      contents[i] = bucket.Get(objects[i].key);
      if (absl::IsUnavailable(contents[i].status())) next = objects.size();
    }
  };
  std::vector<std::future<void>> readers(std::min(kReaders, objects.size() / 4));
  for (std::future<void>& reader : readers) {
    reader = std::async(std::launch::async, [&] {
      const Paced paced;
      read();
    });
  }
  read();
  readers.clear();
  return contents;
}

}  // namespace

Roster::Roster(Bucket bucket, const std::string& name, absl::Duration period)
    : bucket_(std::move(bucket)), key_(absl::StrCat(kMemberFolder, name)), period_(period) {}

absl::Status Roster::Beat(v1::Replica self) {
  *self.mutable_heartbeat() = TimeUtil::MillisecondsToDuration(absl::ToInt64Milliseconds(period_));
  std::string text;
  ABSL_RETURN_IF_ERROR(google::protobuf::util::MessageToJsonString(self, &text));
  const absl::MutexLock lock(beat_mutex_);
  const absl::Time start = absl::Now();
  if (text == written_ && start - written_at_ < period_) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(bucket_.Put(key_, text));
  if (!written_.empty() && absl::Now() - written_at_ > 2 * period_) {
    gap_ended_ = absl::Now();
    gap_ = gap_ended_ - written_at_;
  }
  written_ = std::move(text);
  written_at_ = start;
  return absl::OkStatus();
}

absl::Duration Roster::OutageAllowance() {
  const absl::MutexLock lock(beat_mutex_);
  return absl::Now() - gap_ended_ < kMissedBeats * period_ ? gap_ : absl::ZeroDuration();
}

absl::StatusOr<std::vector<v1::Replica>> Roster::Read() {
  const absl::Duration allowance = OutageAllowance();
  const absl::MutexLock lock(read_mutex_);
  ABSL_ASSIGN_OR_RETURN(const std::vector<Object> objects, bucket_.List(kMemberFolder));
  std::map<std::string, Known> known;
  std::vector<Object> changed;
  for (const Object& object : objects) {
    const auto found = known_.find(object.key);
    if (found != known_.end() && found->second.etag == object.etag) {
      known.insert(*found);
    } else {
      changed.push_back(object);
    }
  }
  const std::vector<absl::StatusOr<Bucket::Content>> contents = GetAll(bucket_, changed);
  for (size_t i = 0; i < changed.size(); ++i) {
    if (absl::IsNotFound(contents[i].status())) continue;  // it has just left
    ABSL_RETURN_IF_ERROR(contents[i].status());
    Known read{.etag = contents[i]->etag};
    if (google::protobuf::util::JsonStringToMessage(contents[i]->bytes, &read.member,
                                                    {.ignore_unknown_fields = true})
            .ok())
      known[changed[i].key] = std::move(read);
  }
  known_ = std::move(known);

  const absl::Time now = NewestOf(objects);
  std::vector<v1::Replica> members;
  for (const Object& object : objects) {
    if (!known_.contains(object.key)) continue;
    v1::Replica& member = members.emplace_back(known_[object.key].member);
    const absl::Duration silence = now - object.modified;
    const absl::Duration period =
        absl::Milliseconds(TimeUtil::DurationToMilliseconds(member.heartbeat()));
    *member.mutable_silent_for() = TimeUtil::SecondsToDuration(absl::ToInt64Seconds(silence));
    member.set_live(silence <= (kMissedBeats * period) + kClockStep + allowance);
  }
  std::ranges::sort(members, {}, &v1::Replica::name);
  return members;
}

absl::Status Roster::RemoveDead() {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Object> objects, bucket_.List(kMemberFolder));
  const absl::Time now = NewestOf(objects);
  for (const Object& object : objects) {
    if (now - object.modified > std::max(kTimeOnRoster, kMissedBeats * period_)) {
      ABSL_RETURN_IF_ERROR(bucket_.Remove(object.key));
    }
  }
  return absl::OkStatus();
}

void Roster::Leave() {
  if (const absl::Status removed = bucket_.Remove(key_); !removed.ok())
    ABSL_LOG(WARNING) << removed.message() << "; the others will find this member silent";
}

}  // namespace torchd
