#include "server/http/connection.h"

#include <poll.h>

#include <algorithm>
#include <boost/asio/dispatch.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
#include <chrono>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/base/text.h"
#include "server/access/slow_transfers.h"
#include "server/http/transport.h"

namespace torchd {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

constexpr std::chrono::seconds kStallLimit(60);
constexpr std::chrono::seconds kLingerLimit(5);
constexpr uint32_t kMaxHeaderBytes = 32U << 10U;
constexpr size_t kReadSize = size_t{64} << 10U;
constexpr uint64_t kSmallBody = uint64_t{16} << 10U;  // exempt from the shared limit

// A client that has only closed its sending side looks like one that has gone, so wait this long
// for the answer before checking for a disconnect.
constexpr std::chrono::milliseconds kWatchAfter(250);

class Connection;

class Exchange final : public HttpExchange {
 public:
  Exchange(std::shared_ptr<HttpContext> context, std::shared_ptr<Connection> connection)
      : context_(std::move(context)), connection_(std::move(connection)) {}

  void Reply(HttpResponse response) override;

  void Run(bool takes_long, absl::AnyInvocable<void() &&> work) override {
    // The work may end this exchange, and the server, before asio returns.
    const std::shared_ptr<HttpContext> context = context_;
    auto run = [work = std::move(work)]() mutable { std::move(work)(); };
    takes_long ? asio::post(context->long_work, std::move(run))
               : asio::dispatch(context->io, std::move(run));
  }

  bool abandoned() const override { return is_abandoned_; }

  void OnAbandoned(std::function<void()> callback) override {
    absl::ReleasableMutexLock lock(mutex_);
    if (connection_ == nullptr) return;
    if (!is_abandoned_) {
      on_abandoned_ = std::move(callback);
      return;
    }
    lock.Release();
    callback();
  }

  void Abandon() {
    absl::ReleasableMutexLock lock(mutex_);
    is_abandoned_ = true;
    const std::function<void()> callback = std::exchange(on_abandoned_, nullptr);
    lock.Release();
    if (callback) callback();
  }

 private:
  const std::shared_ptr<HttpContext> context_;
  std::atomic<bool> is_abandoned_ = false;
  absl::Mutex mutex_;
  std::shared_ptr<Connection> connection_ ABSL_GUARDED_BY(mutex_);  // until the reply
  std::function<void()> on_abandoned_ ABSL_GUARDED_BY(mutex_);
};

// Used only on the server's thread.
class Connection final : public HttpConnection, public std::enable_shared_from_this<Connection> {
 public:
  Connection(HttpContext& context, tcp::socket socket)
      : context_(context), stream_(std::move(socket)), watch_(context.io) {
    context_.connections.insert(this);
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() override {
    SetHeldBytes(0);
    context_.connections.erase(this);
  }

  void Start() {
    error_code ignored;
    peer_ = stream_.tcp().socket().remote_endpoint(ignored).address().to_string();
    if (context_.options.tls == nullptr) {
      ReadHeader();
      return;
    }
    stream_.tcp().expires_after(kStallLimit);
    stream_.StartTls(*context_.options.tls->Get(), Then(&Connection::OnHandshake));
  }

  void Send(HttpResponse answer) {
    exchange_.reset();
    parser_.reset();
    SetHeldBytes(0);
    watch_.cancel();
    if (error_code ignored; std::exchange(is_watching_, false))
      ignored = stream_.tcp().socket().cancel(ignored);
    response_ = {static_cast<http::status>(answer.status), version_, std::move(answer.body)};
    response_.set(http::field::content_type, answer.content_type);
    response_.set("X-Content-Type-Options", "nosniff");
    for (const auto& [name, value] : answer.headers) response_.set(name, value);
    keep_alive_ = keep_alive_ && context_.keeps_alive;
    response_.keep_alive(keep_alive_);
    response_.prepare_payload();
    if (is_head_) response_.body().clear();
    unsent_ = CountUnsent(response_.body().size(), [this] {
      asio::post(context_.io, [weak = weak_from_this()] {
        if (const auto self = weak.lock()) self->Close();
      });
    });
    serializer_.emplace(response_);
    OnWritten({});
  }

  void Close() override {
    const auto self = shared_from_this();
    stream_.tcp().close();
    if (const auto exchange = exchange_) exchange->Abandon();
  }

  void CloseIfSlow(absl::Time now) override {
    if (held_ == 0 || exchange_ != nullptr || now < SlowAfter(body_began_, held_)) return;
    SetHeldBytes(0);
    Close();
  }

 private:
  using Step = void (Connection::*)(error_code);

  struct Continuation {
    std::shared_ptr<Connection> self;
    Step step;

    void operator()(error_code error, size_t /*bytes*/ = 0) const { (*self.*step)(error); }
  };

  Continuation Then(Step step) { return {shared_from_this(), step}; }

  void OnHandshake(error_code error) {
    if (!error) {
      certificate_ = stream_.ClientNames();
      ReadHeader();
    } else if (error.category() == asio::error::get_ssl_category() &&
               ERR_GET_REASON(error.value()) == SSL_R_HTTP_REQUEST) {
      // Posted, because the TLS stream cannot be destroyed inside its own handler.
      asio::post(context_.io, [self = shared_from_this()] {
        self->stream_.DropTls();
        self->SendAndClose(ErrorResponse(400, "this port has TLS; use https://"));
      });
    }
  }

  void ReadHeader() {
    parser_.emplace().header_limit(kMaxHeaderBytes);
    parser_->body_limit(context_.options.max_body_bytes);
    stream_.tcp().expires_after(kStallLimit);
    http::async_read_header(stream_, buffer_, *parser_, Then(&Connection::OnHeader));
  }

  HttpRequest HeadOf(const http::request_header<>& header) const {
    const std::string_view target = header.target();
    HttpRequest request{
        .method = header.method() == http::verb::head ? "GET" : std::string(header.method_string()),
        .path = std::string(target.substr(0, target.find('?'))),
        .peer = peer_,
        .certificate = certificate_};
    for (const auto& field : header)
      request.headers.emplace(absl::AsciiStrToLower(field.name_string()), field.value());
    return request;
  }

  void OnHeader(error_code error) {
    body_began_ = absl::Now();
    if (!error && !parser_->is_done() && context_.options.screen) {
      if (std::optional<HttpResponse> refusal = context_.options.screen(HeadOf(parser_->get()))) {
        SendAndClose(*std::move(refusal));
        return;
      }
    }
    if (error || parser_->is_done() ||
        !absl::EqualsIgnoreCase(parser_->get()[http::field::expect], "100-continue")) {
      OnBodyPart(error);
      return;
    }
    constexpr std::string_view kGoOn = "HTTP/1.1 100 Continue\r\n\r\n";
    asio::async_write(stream_, asio::buffer(kGoOn), Then(&Connection::OnBodyPart));
  }

  void OnBodyPart(error_code error) {
    SetHeldBytes(parser_->get().body().size());
    if (error) {
      Refuse(error);
    } else if (held_ > kSmallBody && !MakeRoom()) {
      SendAndClose(ErrorResponse(429, "too many large requests are waiting; try again later"));
    } else if (parser_->is_done()) {
      Handle(parser_->release());
    } else {
      buffer_.reserve(kReadSize);
      stream_.tcp().expires_after(kStallLimit);
      http::async_read_some(stream_, buffer_, *parser_, Then(&Connection::OnBodyPart));
    }
  }

  bool MakeRoom() {
    const HttpServer::Options& limits = context_.options;
    const uint64_t limit = std::min(std::max(limits.max_total_body_bytes, limits.max_body_bytes),
                                    context_.room_for_bodies.load());
    for (HttpConnection* other : context_.connections) {
      if (context_.body_bytes <= limit) break;
      if (other != this) other->CloseIfSlow(absl::Now());
    }
    return context_.body_bytes <= limit;
  }

  void Refuse(error_code error) {
    if (error.category() != error_code(http::error::bad_method).category() ||
        error == http::error::end_of_stream || error == http::error::partial_message)
      return;
    if (error == http::error::body_limit) {
      SendAndClose(ErrorResponse(413, absl::StrCat("the request is larger than ",
                                                   HumanBytes(context_.options.max_body_bytes),
                                                   "; torchd's --max-message-size raises that")));
    } else if (error == http::error::header_limit) {
      SendAndClose(
          ErrorResponse(431, "the headers are larger than " + HumanBytes(kMaxHeaderBytes)));
    } else {
      SendAndClose(
          ErrorResponse(400, absl::StrCat("this is not an HTTP/1.1 request (", error.message(),
                                          "); gRPC has a port of its own",
                                          stream_.has_tls() ? "" : ", and this one has no TLS")));
    }
  }

  // Sends a refusal and closes the connection, for a request that was not read to its end.
  void SendAndClose(HttpResponse refusal) {
    keep_alive_ = is_head_ = false;
    version_ = 11;
    CountAnswering(1);
    Send(std::move(refusal));
  }

  void SetHeldBytes(uint64_t bytes) { context_.body_bytes += bytes - std::exchange(held_, bytes); }

  void Handle(http::request<http::string_body> request) {
    keep_alive_ = request.keep_alive();
    version_ = request.version();
    is_head_ = request.method() == http::verb::head;
    const auto exchange =
        std::make_shared<Exchange>(context_.shared_from_this(), shared_from_this());
    exchange->request = HeadOf(request);
    exchange->request.body = std::move(request.body());
    exchange_ = exchange;
    CountAnswering(1);
    context_.handler(exchange);
    if (exchange_ != exchange) return;
    watch_.expires_after(kWatchAfter);
    watch_.async_wait(Then(&Connection::Watch));
  }

  void Watch(error_code error) {
    if (error || exchange_ == nullptr || std::exchange(is_watching_, true)) return;
    stream_.tcp().socket().async_wait(tcp::socket::wait_read, Then(&Connection::OnReadable));
  }

  void OnReadable(error_code error) {
    if (error || !is_watching_ || exchange_ == nullptr) return;
    // Readable with no data means that the client closed. Under TLS, an alert may come first.
    pollfd peer{.fd = stream_.tcp().socket().native_handle(), .events = POLLRDHUP};
    if (stream_.tcp().socket().available(error) == 0 ||
        (stream_.has_tls() && poll(&peer, 1, 0) > 0)) {
      std::shared_ptr(exchange_)->Abandon();
    } else if (stream_.has_tls()) {
      is_watching_ = false;
      watch_.expires_after(kWatchAfter);
      watch_.async_wait(Then(&Connection::Watch));
    }
  }

  void OnWritten(error_code error) {
    if (!error && !serializer_->is_done()) {
      stream_.tcp().expires_after(kStallLimit);
      http::async_write_some(stream_, *serializer_, Then(&Connection::OnWritten));
      return;
    }
    unsent_ = nullptr;
    serializer_.reset();
    std::string().swap(response_.body());
    CountAnswering(-1);
    if (error) return;
    if (keep_alive_) {
      ReadHeader();
      return;
    }
    // Closing with bytes unread would reset the connection, and lose the reply.
    error = stream_.tcp().socket().shutdown(tcp::socket::shutdown_send, error);
    stream_.tcp().expires_after(kLingerLimit);
    Linger(error);
  }

  void Linger(error_code error) {
    if (!error)
      stream_.tcp().async_read_some(buffer_.prepare(kReadSize), Then(&Connection::Linger));
  }

  void CountAnswering(int change) {
    const absl::MutexLock lock(context_.mutex);
    context_.answering += change;
  }

  HttpContext& context_;
  Transport stream_;
  std::string peer_;
  std::optional<std::vector<std::string>> certificate_;
  asio::steady_timer watch_;
  boost::beast::flat_buffer buffer_;
  std::optional<http::request_parser<http::string_body>> parser_;
  std::shared_ptr<Exchange> exchange_;  // while its reply is owed
  http::response<http::string_body> response_;
  std::optional<http::response_serializer<http::string_body>> serializer_;
  uint64_t held_ = 0;  // this connection's share of HttpContext::body_bytes
  absl::Time body_began_;
  Unsent unsent_;
  unsigned version_ = 11;
  bool keep_alive_ = false;
  bool is_head_ = false;
  bool is_watching_ = false;
};

void Exchange::Reply(HttpResponse response) {
  absl::ReleasableMutexLock lock(mutex_);
  std::shared_ptr<Connection> connection = std::move(connection_);
  on_abandoned_ = nullptr;
  lock.Release();
  Run(/*takes_long=*/false,
      [connection = std::move(connection), response = std::move(response)]() mutable {
        connection->Send(std::move(response));
      });
}

}  // namespace

void ServeConnection(HttpContext& context, tcp::socket socket) {
  error_code ignored;
  ignored = socket.set_option(tcp::no_delay(true), ignored);
  std::make_shared<Connection>(context, std::move(socket))->Start();
}

}  // namespace torchd
