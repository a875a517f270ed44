#include "server/api/grpc/health_service.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "grpc/health/v1/health.grpc.pb.h"

namespace torchd {
namespace {

using Request = grpc::health::v1::HealthCheckRequest;
using Response = grpc::health::v1::HealthCheckResponse;

constexpr size_t kMaxWatchers = 4096;

Response::ServingStatus StatusOf(std::string_view service, bool ready) {
  if (service == "liveness") return Response::SERVING;
  if (service.empty() || service == "readiness" || service == "torchd.v1.Inference" ||
      service == "torchd.v1.Admin") {
    return ready ? Response::SERVING : Response::NOT_SERVING;
  }
  return Response::SERVICE_UNKNOWN;
}

// Sends each change of status. gRPC may run a reaction inside the call that starts an operation, so
// none is started under the lock.
class Watcher final : public grpc::ServerWriteReactor<Response> {
 public:
  explicit Watcher(std::string service) : service_(std::move(service)) {}

  static std::shared_ptr<Watcher> Create(std::string service) {
    auto watcher = std::make_shared<Watcher>(std::move(service));
    return watcher->self_ = watcher;
  }

  void Update(bool ready) {
    Advance([&](State& state) { state.latest = StatusOf(service_, ready); });
  }
  void Close() {
    Advance([](State& state) { state.closing = true; });
  }

  void OnWriteDone(bool ok) override {
    Advance([ok](State& state) {
      state.busy = false;
      state.closing |= !ok;
    });
  }
  void OnCancel() override { Close(); }
  void OnDone() override { self_.reset(); }

 private:
  struct State {
    Response::ServingStatus latest = Response::UNKNOWN;
    bool busy = false;  // writing, or finished
    bool closing = false;
  };

  template <typename Change>
  void Advance(const Change& change) {
    absl::ReleasableMutexLock lock(mutex_);
    change(state_);
    const bool is_news = state_.latest != sent_.status();
    if (state_.busy || (!is_news && !state_.closing)) return;
    state_.busy = true;
    sent_.set_status(state_.latest);
    lock.Release();
    if (is_news) {
      StartWrite(&sent_);
    } else {
      Finish({grpc::StatusCode::UNAVAILABLE, "the health stream is closed"});
    }
  }

  const std::string service_;
  std::shared_ptr<Watcher> self_;  // gRPC's reference
  absl::Mutex mutex_;
  State state_ ABSL_GUARDED_BY(mutex_);
  Response sent_;  // changes under the lock, and only when no write is in flight
};

class Health final : public HealthService, public grpc::health::v1::Health::CallbackService {
 public:
  explicit Health(std::function<bool()> ready) : ready_(std::move(ready)) {}

  grpc::Service& service() override { return *this; }

  grpc::ServerUnaryReactor* Check(grpc::CallbackServerContext* context, const Request* request,
                                  Response* reply) override {
    reply->set_status(StatusOf(request->service(), ready_()));
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(reply->status() != Response::SERVICE_UNKNOWN
                        ? grpc::Status::OK
                        : grpc::Status(grpc::StatusCode::NOT_FOUND,
                                       "unknown service; ask for 'liveness' or 'readiness'"));
    return reactor;
  }

  grpc::ServerWriteReactor<Response>* Watch(grpc::CallbackServerContext* /*context*/,
                                            const Request* request) override {
    const std::shared_ptr<Watcher> watcher = Watcher::Create(std::string(request->service()));
    const absl::MutexLock lock(mutex_);
    watcher->Update(ready_());
    if (closed_ || watchers_.size() >= kMaxWatchers) {
      watcher->Close();
    } else {
      watchers_.push_back(watcher);
    }
    return watcher.get();
  }

  void Refresh() override {
    const absl::MutexLock lock(mutex_);
    const bool ready = ready_();
    const bool closed = closed_;
    std::erase_if(watchers_, [&](const std::weak_ptr<Watcher>& weak) {
      const std::shared_ptr<Watcher> watcher = weak.lock();
      if (watcher == nullptr) return true;
      watcher->Update(ready);
      if (closed) watcher->Close();
      return closed;
    });
  }

  void Close() override {
    {
      const absl::MutexLock lock(mutex_);
      closed_ = true;
    }
    Refresh();
  }

 private:
  const std::function<bool()> ready_;
  absl::Mutex mutex_;
  std::vector<std::weak_ptr<Watcher>> watchers_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

std::unique_ptr<HealthService> HealthService::Create(std::function<bool()> ready) {
  return std::make_unique<Health>(std::move(ready));
}

}  // namespace torchd
