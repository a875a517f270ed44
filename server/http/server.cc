#include "server/http/server.h"

#include <pthread.h>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <chrono>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"

#include "server/http/connection.h"

namespace torchd {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

constexpr size_t kMaxConnections = 4096;

class Listener final : public HttpServer {
 public:
  // Throws if it cannot listen.
  Listener(const Options& options, HttpHandler handler)
      : context_(std::make_shared<HttpContext>(std::move(handler), options)),
        acceptor_(
            context_->io,
            *tcp::resolver(context_->io).resolve(options.host, absl::StrCat(options.port)).begin()),
        port_(acceptor_.local_endpoint().port()) {
    Accept();
    thread_ = std::thread([this] {
      pthread_setname_np(pthread_self(), "torchd-http");
      context_->io.run();
    });
  }
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): only if memory runs out
  ~Listener() override {
    absl::Notification closed;
    asio::post(context_->io, [&] {
      error_code ignored;
      ignored = acceptor_.close(ignored);
      auto& open = context_->connections;
      // Iterate over a copy: closing a connection may erase it from the set.
      for (HttpConnection* connection : std::vector(open.begin(), open.end())) connection->Close();
      closed.Notify();
    });
    closed.WaitForNotification();
    Drain(absl::InfiniteFuture());
    context_->long_work.join();
    work_.reset();
    thread_.join();
  }

  int port() const override { return port_; }
  void StopKeepingAlive() override { context_->keeps_alive = false; }
  void LimitBodies(uint64_t bytes) override { context_->room_for_bodies = bytes; }

  void Drain(absl::Time deadline) override {
    const absl::MutexLock lock(context_->mutex);
    context_->mutex.AwaitWithDeadline(
        absl::Condition(
            +[](int64_t* count) { return *count == 0; }, &context_->answering),
        deadline);
  }

 private:
  void Accept() {
    acceptor_.async_accept([this](error_code error, tcp::socket socket) {
      if (!acceptor_.is_open()) return;
      // A connection over the limit is closed at once.
      if (!error && context_->connections.size() < kMaxConnections)
        ServeConnection(*context_, std::move(socket));
      // Pause after an error: without free descriptors, accept fails at once and would spin.
      pause_.expires_after(std::chrono::milliseconds(error ? 100 : 0));
      pause_.async_wait([this](error_code) { Accept(); });
    });
  }

  const std::shared_ptr<HttpContext> context_;
  asio::executor_work_guard<asio::io_context::executor_type> work_{context_->io.get_executor()};
  tcp::acceptor acceptor_;
  asio::steady_timer pause_{context_->io};
  const int port_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Options& options,
                                                              HttpHandler handler) {
  try {
    return std::make_unique<Listener>(options, std::move(handler));
  } catch (const boost::system::system_error& error) {
    return Unavailable("cannot listen on ", options.host, ":", options.port, ": ",
                       error.code().message());
  }
}

}  // namespace torchd
