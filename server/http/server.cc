#include "server/http/server.h"

#include <pthread.h>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http.hpp>
#include <chrono>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace torchd {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

constexpr std::chrono::seconds kIdleLimit(60);
constexpr long kMaxConnections = 256;

HttpResponse Route(const HttpServer::Routes& routes, http::verb method, std::string_view target) {
  const auto route = routes.find(target.substr(0, target.find('?')));
  if (route == routes.end()) {
    const std::string paths = absl::StrJoin(
        routes, ", ", [](std::string* out, const auto& known) { out->append(known.first); });
    return {.status = 404,
            .body = absl::StrCat(R"({"error":"no such path; this port serves )", paths, "\"}")};
  }
  if (method != http::verb::get && method != http::verb::head)
    return {.status = 405, .body = R"({"error":"use GET"})"};
  return route->second();
}

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, std::shared_ptr<const HttpServer::Routes> routes)
      : stream_(std::move(socket)), routes_(std::move(routes)) {}

  void Read() {
    stream_.expires_after(kIdleLimit);
    http::async_read(stream_, buffer_, parser_.emplace(),
                     [self = shared_from_this()](error_code error, size_t) {
                       if (!error) self->Reply(self->parser_->get());
                     });
  }

 private:
  void Reply(const http::request<http::string_body>& request) {
    HttpResponse answer = Route(*routes_, request.method(), request.target());
    response_ = {static_cast<http::status>(answer.status), request.version(),
                 std::move(answer.body)};
    response_.set(http::field::content_type, answer.content_type);
    response_.keep_alive(request.keep_alive());
    response_.prepare_payload();
    if (request.method() == http::verb::head) response_.body().clear();
    stream_.expires_after(kIdleLimit);
    http::async_write(stream_, response_, [self = shared_from_this()](error_code error, size_t) {
      if (!error && self->response_.keep_alive()) self->Read();
    });
  }

  boost::beast::tcp_stream stream_;
  const std::shared_ptr<const HttpServer::Routes> routes_;
  boost::beast::flat_buffer buffer_;
  std::optional<http::request_parser<http::string_body>> parser_;
  http::response<http::string_body> response_;
};

class Server final : public HttpServer {
 public:
  // Throws if it cannot listen.
  Server(const std::string& host, int port, Routes routes)
      : routes_(std::make_shared<const Routes>(std::move(routes))),
        acceptor_(context_, *tcp::resolver(context_).resolve(host, absl::StrCat(port)).begin()),
        port_(acceptor_.local_endpoint().port()) {
    Accept();
    thread_ = std::thread([this] {
      pthread_setname_np(pthread_self(), "torchd-http");
      context_.run();
    });
  }
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() override {
    context_.stop();
    thread_.join();
  }

  int port() const override { return port_; }

 private:
  void Accept() {
    acceptor_.async_accept([this](error_code error, tcp::socket socket) {
      // Each connection holds one reference to the routes. One too many is closed at once.
      if (!error && routes_.use_count() <= kMaxConnections)
        std::make_shared<Connection>(std::move(socket), routes_)->Read();
      // Out of descriptors, accepting fails at once, and would spin.
      pause_.expires_after(std::chrono::milliseconds(error ? 100 : 0));
      pause_.async_wait([this](error_code) { Accept(); });
    });
  }

  const std::shared_ptr<const Routes> routes_;
  asio::io_context context_{1};
  tcp::acceptor acceptor_;
  asio::steady_timer pause_{context_};
  const int port_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& host, int port,
                                                              Routes routes) {
  try {
    return std::make_unique<Server>(host, port, std::move(routes));
  } catch (const boost::system::system_error& error) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", host, ":", port, ": ", error.code().message()));
  }
}

}  // namespace torchd
