#include "server/daemon.h"

#include <pthread.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstddef>
#include <cstdlib>
#include <system_error>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"

#include "core/base/cgroup.h"
#include "core/base/text.h"
#include "core/dispatch/request_log.h"
#include "core/format/byte_source.h"
#include "core/module/libraries.h"
#include "core/store/local_store.h"
#include "core/store/transient_store.h"
#include "core/tensor/allocator.h"
#include "server/access/slow_transfers.h"
#include "server/api/grpc_server.h"
#include "server/api/http_routes.h"
#include "server/bucket/fleet.h"
#include "server/http/server.h"
#include "server/metrics/memory.h"
#include "server/metrics/metrics.h"
#include "server/repository/repository.h"
#include "server/source/bucket_follower.h"
#include "server/state_folder.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kTimeToCancel = absl::Seconds(3);
constexpr int kSpareWorkers = 16;

// Blocks SIGTERM and SIGINT in this thread and all later ones, so that Wait receives them.
class StopSignals {
 public:
  StopSignals() {
    (void)std::signal(SIGPIPE, SIG_IGN);
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGTERM);
    sigaddset(&signals_, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }

  bool Wait(absl::Duration timeout) const {
    const timespec time = absl::ToTimespec(timeout);
    return sigtimedwait(&signals_, nullptr, &time) > 0;
  }

  // From now on, the signals end the process at once. That never damages the store.
  void Release() const { pthread_sigmask(SIG_UNBLOCK, &signals_, nullptr); }

 private:
  sigset_t signals_{};
};

// Ends the process if draining takes too long. Nothing else can stop a model that never returns.
class DrainWatchdog {
 public:
  DrainWatchdog() = default;
  DrainWatchdog(const DrainWatchdog&) = delete;
  DrainWatchdog& operator=(const DrainWatchdog&) = delete;
  ~DrainWatchdog() { drained_.Notify(); }

  void Start(absl::Duration limit) {
    thread_ = std::jthread([this, limit] {
      if (drained_.WaitForNotificationWithTimeout(limit)) return;
      ABSL_LOG(ERROR) << "a model or a load did not finish within --drain-timeout; stopping anyway";
      std::_Exit(1);
    });
  }

 private:
  absl::Notification drained_;
  std::jthread thread_;
};

// Fills in the default `state_dir`.
absl::StatusOr<std::unique_ptr<Store>> OpenStore(DaemonOptions& options,
                                                 const std::shared_ptr<S3>& s3) {
  if (options.read_only) {
    ABSL_LOG(INFO) << "read-only: the models mirror their folders, and nothing is stored";
    return MakeTransientStore();
  }
  if (options.bucket) {
    const Bucket bucket(s3, *options.bucket);
    absl::StatusOr<std::unique_ptr<BucketStore>> store = BucketStore::Open(bucket);
    ABSL_RETURN_IF_ERROR(Annotate(store.status(), "--store"));
    ABSL_LOG(INFO) << "store: " << bucket.UrlOf("");
    return store;
  }
  fs::path& folder = options.state_dir;
  const bool is_default = folder.empty();
  if (is_default) {
    ABSL_ASSIGN_OR_RETURN(folder, DefaultStateFolder(options.paths));
  }
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Store> store, OpenLocalStore(folder));
  if (const absl::Status remembered =
          is_default ? RememberPaths(folder, options.paths) : absl::OkStatus();
      !remembered.ok())
    ABSL_LOG(WARNING) << remembered.message();
  ABSL_LOG(INFO) << "state folder: " << folder.native();
  return store;
}

// Without a state folder, crash markers go in the temporary folder, and last as long as it does.
fs::path CrashFolder(const DaemonOptions& options) {
  if (!options.read_only && !options.bucket) return options.state_dir / "crashes";
  std::error_code error;
  const fs::path temporary = fs::temp_directory_path(error);
  return error ? temporary : temporary / absl::StrCat("torchd-crashes-", geteuid());
}

FolderRole FolderRoleFor(const DaemonOptions& options) {
  if (options.read_only) return FolderRole::kMirror;
  return options.bucket ? FolderRole::kSeed : FolderRole::kEdits;
}

std::string MemberName(const DaemonOptions& options) {
  if (!options.replica_name.empty()) return options.replica_name;
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return absl::StrCat(Printable(host.data()), ":", options.grpc.port);
}

Dispatcher::Options SizeWorkers(const DaemonOptions& options) {
  const int cpus = UsableCpus();
  const int workers =
      options.workers > 0 ? options.workers : std::max(1, cpus / std::max(1, options.threads));
  const int threads = options.threads > 0 ? options.threads : std::max(1, cpus / workers);
  ABSL_LOG(INFO) << "workers: " << workers << ", threads each: " << threads << ", CPUs: " << cpus;
  if (workers * threads > cpus)
    ABSL_LOG(WARNING) << "workers times threads is more than the CPUs, which slows every request";
  return {.workers = workers,
          .threads_per_worker = threads,
          .max_queued_bytes = options.max_queued_bytes,
          .max_pooled_bytes = options.max_pooled_bytes,
          .threads_when_alone = options.threads == 0 && threads < cpus ? cpus : 0,
          .spare_workers = options.workers == 1 ? 0 : kSpareWorkers};
}

absl::StatusOr<std::unique_ptr<HttpServer>> Listen(std::string_view flag, Address& address,
                                                   HttpServer::Options options,
                                                   HttpHandler handler) {
  options.host = address.host;
  options.port = address.port;
  absl::StatusOr<std::unique_ptr<HttpServer>> server =
      HttpServer::Start(options, std::move(handler));
  if (!server.ok()) return Annotate(server.status(), flag);
  address.port = (*server)->port();
  return server;
}

HttpResponse AnswerScrape(const oip::Catalog& catalog, const HttpRequest& request) {
  if (std::optional<HttpResponse> health = Routes::Probe(catalog, request))
    return *std::move(health);
  if (request.path != "/metrics")
    return ErrorResponse(404, "no such path; this port serves /metrics and the health probes");
  if (request.method != "GET") return ErrorResponse(405, "use GET");
  return {200, "text/plain; version=0.0.4; charset=utf-8",
          Scrape(catalog.registry(), catalog.ServerReady())};
}

// A thousand connections would otherwise pass the usual soft limit.
void AllowAllDescriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 1U << 16U));
  setrlimit(RLIMIT_NOFILE, &limit);
}

// Tells systemd a state, such as "READY=1", if it has asked for that with $NOTIFY_SOCKET. The
// protocol is one datagram, which sd_notify(3) documents as stable, so libsystemd is not needed.
void NotifyServiceManager(std::string_view state) {
  const char* given = std::getenv("NOTIFY_SOCKET");
  if (given == nullptr || *given == '\0') return;
  const std::string_view path = given;
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t size = path.copy(address.sun_path, sizeof(address.sun_path));
  if (path[0] == '@') address.sun_path[0] = '\0';  // an abstract name
  const int descriptor = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (sendto(descriptor, state.data(), state.size(), MSG_DONTWAIT,
             reinterpret_cast<const sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + size) < 0)
    ABSL_LOG(WARNING) << FileError("notify", path).message();
  if (descriptor >= 0) close(descriptor);
}

void TendUntilStopped(const StopSignals& signals, Registry& registry, const oip::Catalog& catalog,
                      GrpcServer& grpc, HttpServer& http, Secrets& secrets) {
  for (bool announced = false; !signals.Wait(absl::Milliseconds(announced ? 250 : 20));) {
    grpc.health().Refresh();
    registry.Tend();
    // Decoding a message doubles its memory, and gRPC overshoots its limit before it reacts.
    grpc.LimitBuffers(registry.budget().room_for_requests() / 3);
    http.LimitBodies(registry.budget().room_for_requests() / 2);
    if (secrets.Refresh()) {
      if (const absl::Status used = grpc.UseIdentity(*secrets.tls()->Get()); !used.ok())
        ABSL_LOG(WARNING) << "gRPC cannot use the new TLS files: " << used.message();
    }
    ReturnFreedMemory(registry);
    if (DropSlowReplies()) registry.census().NoteFreed();
    if (!announced && catalog.ServerReady()) {
      announced = true;
      grpc.health().Refresh();
      ABSL_LOG(INFO) << "ready";
      NotifyServiceManager("READY=1");
    }
  }
}

}  // namespace

absl::Status PrepareProcess(const DaemonOptions& options) {
  InstallScopeAllocator();
  AllowAllDescriptors();
  SetUnsentLimit(options.max_queued_bytes);
  // A package's own checks would refuse a batch of one; torchd's take their place.
  unsetenv("AOTI_RUNTIME_CHECK_INPUTS");
  // Besides oneDNN's own cache, LibTorch keeps this many kernels for each thread, permanently.
  setenv("LRU_CACHE_CAPACITY", "64", /*replace=*/0);
  // After its buffers have been full, gRPC refuses every call until a smoothed memory pressure
  // falls, which takes minutes under light traffic. These thresholds are unreachable, so gRPC ends
  // calls only while the buffers are actually full.
  setenv("GRPC_EXPERIMENTAL_TARGET_MEMORY_PRESSURE", "2", /*replace=*/1);
  setenv("GRPC_EXPERIMENTAL_MEMORY_PRESSURE_THRESHOLD", "3", /*replace=*/1);
  for (const fs::path& path : options.libraries) ABSL_RETURN_IF_ERROR(LoadLibrary(path));
  return absl::OkStatus();
}

absl::Status RunDaemon(DaemonOptions options) {
  const StopSignals signals;
  DrainWatchdog watchdog;
  for (const fs::path& path : options.paths) ABSL_RETURN_IF_ERROR(FindModels(path).status());
  ABSL_ASSIGN_OR_RETURN(Secrets secrets, Secrets::Read(options.security));
  ABSL_RETURN_IF_ERROR(PrepareProcess(options));
  const std::shared_ptr<S3> s3 = MakeS3();
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Store> store, OpenStore(options, s3));
  auto* const shared = dynamic_cast<BucketStore*>(store.get());

  Registry registry(*store,
                    {.workers = SizeWorkers(options),
                     .make_observer = MakeObserver,
                     .versions = {.memory = {static_cast<int64_t>(options.max_memory_bytes)},
                                  .max_check_time = options.max_check_time,
                                  .max_run_time = options.max_run_time,
                                  .crash_folder = CrashFolder(options)}});
  ABSL_ASSIGN_OR_RETURN(
      const std::unique_ptr<Repository> repository,
      Repository::Create(registry, {options.paths, options.poll_interval,
                                    options.ready_when_any_serves, s3, FolderRoleFor(options)}));
  Fleet fleet(registry, {shared, options.poll_interval, options.ready_when_any_serves,
                         [&] { return repository->Ready(); }});
  const BucketFollower sources(
      registry, {s3, shared != nullptr ? std::optional(shared->bucket()) : std::nullopt,
                 options.poll_interval});
  const absl::Cleanup end_transfers = [&] { StopRetrying(*s3); };
  const oip::Catalog catalog(registry, *repository, [&] { return fleet.Ready(); });

  Routes routes(catalog, secrets.RulesFor("--http", options.http), options.max_message_bytes);
  ABSL_ASSIGN_OR_RETURN(
      std::unique_ptr<HttpServer> http,
      Listen("--http", options.http,
             {.max_body_bytes = options.max_message_bytes,
              .max_total_body_bytes = options.max_queued_bytes,
              .long_work_threads = std::clamp(UsableCpus(), 2, 16),
              .tls = secrets.tls(),
              .screen = [&](const HttpRequest& head) { return routes.Screen(head); }},
             [&](const auto& exchange) { routes.Handle(exchange); }));
  ABSL_ASSIGN_OR_RETURN(
      const auto scrapes,
      Listen("--metrics", options.metrics, {.max_body_bytes = 1024}, [&](const auto& exchange) {
        exchange->Reply(AnswerScrape(catalog, exchange->request));
      }));
  const AdminOptions admin{
      .fleet = &fleet,
      .allow_module_upload = options.allow_module_upload,
      .max_upload_bytes = options.max_upload_bytes,
      // In a bucket, any version but the current one would have to be downloaded.
      .versions_to_reuse = options.bucket ? 1U : 3U};
  ABSL_RETURN_IF_ERROR(Annotate(options.grpc.CheckNotInUse(), "--grpc"));
  const auto started = GrpcServer::Start(
      registry, *repository, catalog,
      {options.grpc.ToString(), static_cast<int>(options.max_message_bytes), admin,
       secrets.RulesFor("--grpc", options.grpc), secrets.tls(), options.max_connection_age});
  ABSL_RETURN_IF_ERROR(Annotate(started.status(), "--grpc"));
  GrpcServer& grpc = **started;
  options.grpc.port = grpc.port();
  ABSL_RETURN_IF_ERROR(Annotate(fleet.Join(MemberName(options)), "--store"));
  ABSL_LOG(INFO) << "listening: grpc " << options.grpc.ToString() << " http "
                 << options.http.ToString() << " metrics " << options.metrics.ToString();

  MarkProgramMemory();
  repository->Start();
  TendUntilStopped(signals, registry, catalog, grpc, *http, secrets);

  fleet.Drain();
  http->StopKeepingAlive();
  NotifyServiceManager("STOPPING=1");
  grpc.health().Refresh();
  signals.Release();
  ABSL_LOG(INFO) << "draining; a second signal stops at once";
  absl::SleepFor(options.drain_delay);
  watchdog.Start(options.drain_timeout + kTimeToCancel);
  registry.events().Close();
  const absl::Time deadline = absl::Now() + options.drain_timeout;
  routes.Stop();
  grpc.Shutdown(options.drain_timeout);
  http->Drain(deadline);
  http.reset();
  FlushRequestLog();
  ABSL_LOG(INFO) << "stopped";
  return absl::OkStatus();
}

}  // namespace torchd
