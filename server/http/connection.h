// One client's connection to an HttpServer. Internal to server/http.
#pragma once

#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/thread_pool.hpp>
#include <cstdint>
#include <memory>
#include <set>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

#include "server/http/server.h"

namespace torchd {

class HttpConnection {
 public:
  virtual ~HttpConnection() = default;

  // Closes the connection, and abandons its request.
  virtual void Close() = 0;

  // Closes the connection if it holds part of a request body and the rest is arriving slowly.
  virtual void CloseIfSlow(absl::Time now) = 0;
};

// What a server's connections share. An exchange keeps it alive, as it may be used from any thread.
struct HttpContext : std::enable_shared_from_this<HttpContext> {
  HttpContext(HttpHandler handler, const HttpServer::Options& options)
      : handler(std::move(handler)), options(options), long_work(options.long_work_threads) {}

  const HttpHandler handler;
  const HttpServer::Options options;
  std::atomic<bool> keeps_alive = true;
  std::atomic<uint64_t> room_for_bodies = UINT64_MAX;
  uint64_t body_bytes = 0;  // this and `connections` belong to the thread of `io`
  std::set<HttpConnection*> connections;
  absl::Mutex mutex;
  int64_t answering ABSL_GUARDED_BY(mutex) = 0;  // requests whose reply is not yet sent
  boost::asio::io_context io{1};
  boost::asio::thread_pool long_work;
};

// Answers the socket's requests, one at a time, for as long as it stays open.
void ServeConnection(HttpContext& context, boost::asio::ip::tcp::socket socket);

}  // namespace torchd
